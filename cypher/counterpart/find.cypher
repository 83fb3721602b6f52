// For each prefix of `colours`, a bounded number of the nodes that have it, all in one row.
UNWIND range(0, size($prefixes) - 1) AS position
CALL (position) {
  MATCH (node:GmvNode)
  USING INDEX SEEK node:GmvNode(colours)
  WHERE node.colours STARTS WITH $prefixes[position]
  MATCH (view)-[:GMV_HOLDS]->(node)
  WHERE view.ready
  RETURN view, node LIMIT $limit
}
WITH position, view.id AS id, node.count AS count, right(node.answer, 32) AS key
// A node that is being deleted reads as null.
WHERE id IS NOT NULL AND count IS NOT NULL AND key IS NOT NULL
WITH collect([position, id, count, key]) AS matches
RETURN matches, $request_id AS request_id
