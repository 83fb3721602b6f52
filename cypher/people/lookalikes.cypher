// Nodes that look alike for some rounds but whose outputs differ, the largest difference first.
// Approximate answers at that depth have their largest errors here.
// $index (text) the index's name, for its last written generation, or a generation's id
// $rounds (integer) the number of matching rounds [default: 1]
// $limit (integer) the maximum row count [default: 10]
CALL () {
  MATCH (:GmvIndex {name: $index})-[:GMV_HAS]->(model:GmvModel) RETURN model
  UNION
  MATCH (model:GmvModel {id: $index}) RETURN model
}
WITH model ORDER BY model.written_at DESC LIMIT 1
MATCH (view:GmvView {model: model.id, ready: true})-[:GMV_HOLDS]->(node)
USING INDEX SEEK view:GmvView(model, ready)
WITH left(node.colours, 16 + 33 * ($rounds + 1)) AS colours, node.output AS output,
     view.origin AS graph, node.origin AS node
WHERE output IS NOT NULL
UNWIND range(0, size(output) - 1) AS column
WITH colours, column, min([output[column], graph, node]) AS low, max([output[column], graph, node]) AS high
WHERE high[0] > low[0]
WITH colours, max([high[0] - low[0], column] + low + high) AS widest
RETURN widest[0] AS difference, widest[1] AS column,
       widest[2] AS low, widest[3] AS low_graph, widest[4] AS low_node,
       widest[5] AS high, widest[6] AS high_graph, widest[7] AS high_node, colours
ORDER BY difference DESC, colours
LIMIT $limit
