// For each `model/c0/…/cR` that has a counterpart, the deepest round at which it has one.
UNWIND range(0, size($colours) - 1) AS position
CALL (position) {
  UNWIND range($rounds, $min_rounds, -1) AS round
  WITH round, left($colours[position], 16 + 33 * (round + 1)) AS prefix
  CALL (prefix) {
    MATCH (node:GmvNode)
    USING INDEX SEEK node:GmvNode(colours)
    WHERE node.colours STARTS WITH prefix
    MATCH (view)-[:GMV_HOLDS]->(node)
    WHERE view.ready
    RETURN view LIMIT 1
  }
  RETURN round LIMIT 1
}
WITH collect(position) AS positions, collect(round) AS depths
RETURN positions, depths, $request_id AS request_id
