// The counterparts of a colour at each depth, deepest first, with the graphs they came from.
// A node that matches for three rounds also matches for two, so it can appear at both depths.
// $index (text) the index's name, for its last written generation, or a generation's id
// $colours (text) a GmvNode's `colours`, or a row of index.colours(graph) joined by slashes
// $limit (integer) the maximum number of counterparts at each depth [default: 5]
CALL () {
  MATCH (:GmvIndex {name: $index})-[:GMV_HAS]->(model:GmvModel) RETURN model
  UNION
  MATCH (model:GmvModel {id: $index}) RETURN model
}
WITH model ORDER BY $colours STARTS WITH model.id + '/' DESC, model.written_at DESC LIMIT 1
WITH CASE WHEN $colours STARTS WITH model.id + '/' THEN '' ELSE model.id + '/' END + $colours AS colours
UNWIND range(size(split(colours, '/')) - 2, 0, -1) AS depth
WITH depth, left(colours, 16 + 33 * (depth + 1)) AS prefix
CALL (prefix) {
  MATCH (node:GmvNode)
  USING INDEX SEEK node:GmvNode(colours)
  WHERE node.colours STARTS WITH prefix
  MATCH (view)-[:GMV_HOLDS]->(node)
  WHERE view.ready
  RETURN view, node LIMIT $limit
}
RETURN depth, view.origin AS graph, node.origin AS node, node.count AS count, node.output AS output,
       view.id AS view
ORDER BY depth DESC, graph, node
