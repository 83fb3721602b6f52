// The first round at which no view has the colour of a node of your graph, or else the model's rounds + 1.
// There is no row if the generation of its colours has no views.
// $index (text) the index's name, or a generation's id
// {label} (identifier) the node's label
// {key} (identifier) the property that holds its key [default: id]
// {colours_property} (identifier) the property that `write(colours=...)` wrote [default: gmv_colours]
// $node (text) the node's key
UNWIND [$node] + [number IN [toIntegerOrNull($node)] WHERE number <> $node AND toString(number) = $node] AS key
MATCH (source:`{label}` {`{key}`: key})
USING INDEX SEEK source:`{label}`(`{key}`)
WITH source.`{colours_property}` AS colours
MATCH (model:GmvModel {id: left(colours, 16)})
USING INDEX SEEK model:GmvModel(id)
WHERE model.id = $index OR EXISTS { (index)-[:GMV_HAS]->(model) WHERE index.name = $index }
CALL (model) {
  MATCH (view:GmvView {model: model.id, ready: true})
  USING INDEX SEEK view:GmvView(model, ready)
  RETURN view AS any_view LIMIT 1
}
CALL (model, colours) {
  UNWIND range(0, model.rounds) AS depth
  WITH left(colours, 16 + 33 * (depth + 1)) AS prefix
  CALL (prefix) {
    MATCH (node:GmvNode)
    USING INDEX SEEK node:GmvNode(colours)
    WHERE node.colours STARTS WITH prefix
    MATCH (view)-[:GMV_HOLDS]->(node)
    WHERE view.ready
    RETURN node LIMIT 1
  }
  RETURN count(*) AS novelty
}
RETURN novelty
