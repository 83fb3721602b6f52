// Those of these minimised views whose answers are all referenced by another view.
UNWIND $ids AS id
MATCH (view:GmvView {id: id})
USING INDEX SEEK view:GmvView(id)
WHERE view.ready AND view.minimised AND NOT EXISTS {
  MATCH (view)-[:GMV_HOLDS]->(node)
  WITH node.answer AS key
  MATCH (answer:GmvAnswer {key: key})
  USING INDEX SEEK answer:GmvAnswer(key)
  WHERE answer.views = 1
}
RETURN id, view.nodes AS nodes, view.edges AS edges,
       view.added_nodes AS added_nodes, view.added_outputs AS added_outputs
ORDER BY nodes, id
