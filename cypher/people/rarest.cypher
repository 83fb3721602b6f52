// The neighbourhoods that the fewest nodes in the views have, each with an example.
// $index (text) the index's name, for its last written generation, or a generation's id
// $rounds (integer) the radius of a neighbourhood, in rounds [default: 1]
// $limit (integer) the maximum row count [default: 10]
CALL () {
  MATCH (:GmvIndex {name: $index})-[:GMV_HAS]->(model:GmvModel) RETURN model
  UNION
  MATCH (model:GmvModel {id: $index}) RETURN model
}
WITH model ORDER BY model.written_at DESC LIMIT 1
MATCH (view:GmvView {model: model.id, ready: true})-[:GMV_HOLDS]->(node)
USING INDEX SEEK view:GmvView(model, ready)
WHERE node.colours IS NOT NULL
WITH left(node.colours, 16 + 33 * ($rounds + 1)) AS colours, sum(node.count) AS nodes,
     count(DISTINCT view) AS views, min([view.origin, node.origin]) AS example
RETURN nodes, views, example[0] AS graph, example[1] AS node, colours
ORDER BY nodes ASC, colours
LIMIT $limit
