// A view's nodes and edges, which Neo4j's own tools draw. A node that no edge leaves has a row of its own.
// $index (text) the index's name
// $view (text) the view's id
MATCH (view:GmvView {id: $view})
USING INDEX SEEK view:GmvView(id)
WHERE view.ready AND EXISTS { (:GmvIndex {name: $index})-[:GMV_HAS]->(model) WHERE model.id = view.model }
MATCH (view)-[:GMV_HOLDS]->(source)
OPTIONAL MATCH (source)-[edge:GMV_EDGE]->(target)
RETURN source, edge, target
ORDER BY source.position, target.position
