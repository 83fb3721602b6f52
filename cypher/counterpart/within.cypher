// All nodes with an output in each of these views.
// A view of more than $max_collected nodes has a row for each node, so that no record outgrows the heap.
UNWIND $ids AS id
MATCH (view:GmvView {id: id})
USING INDEX SEEK view:GmvView(id)
WHERE view.ready
CALL (view) {
  MATCH (view)-[:GMV_HOLDS]->(node)
  WHERE view.nodes <= $max_collected AND node.answer IS NOT NULL
  RETURN collect([node.colours, node.count, right(node.answer, 32)]) AS nodes
  UNION ALL
  MATCH (view)-[:GMV_HOLDS]->(node)
  WHERE view.nodes > $max_collected AND node.answer IS NOT NULL
  RETURN [[node.colours, node.count, right(node.answer, 32)]] AS nodes
}
// A node that is being deleted reads as null.
RETURN id, [values IN nodes WHERE all(value IN values WHERE value IS NOT NULL)] AS nodes
