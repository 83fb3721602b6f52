// How many distinct outputs each view holds, and how many of them no other view does.
// $index (text) the index's name, for its last written generation, or a generation's id
// $limit (integer) the maximum row count [default: 10]
CALL () {
  MATCH (:GmvIndex {name: $index})-[:GMV_HAS]->(model:GmvModel) RETURN model
  UNION
  MATCH (model:GmvModel {id: $index}) RETURN model
}
WITH model ORDER BY model.written_at DESC LIMIT 1
MATCH (view:GmvView {model: model.id, ready: true})
USING INDEX SEEK view:GmvView(model, ready)
CALL (view) {
  UNWIND [view.answer] + COLLECT { MATCH (view)-[:GMV_HOLDS]->(node) RETURN DISTINCT node.answer } AS key
  MATCH (answer:GmvAnswer {key: key})
  USING INDEX SEEK answer:GmvAnswer(key)
  WHERE answer.views = 1
  RETURN count(*) AS only_here
}
RETURN view.id AS view, view.origin AS graph, view.seed AS seed, view.nodes AS nodes, view.outputs AS outputs,
       only_here, view.uses AS uses
ORDER BY only_here DESC, outputs DESC, view
LIMIT $limit
