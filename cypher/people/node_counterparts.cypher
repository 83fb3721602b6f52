// The counterparts in the views of a node of your graph, each once, deepest first.
// $index (text) the index's name, or a generation's id
// {label} (identifier) the node's label
// {key} (identifier) the property that holds its key [default: id]
// {colours_property} (identifier) the property that `write(colours=...)` wrote [default: gmv_colours]
// $node (text) the node's key
// $min_rounds (integer) the minimum depth [default: 0]
// $limit (integer) the maximum row count [default: 10]
UNWIND [$node] + [number IN [toIntegerOrNull($node)] WHERE number <> $node AND toString(number) = $node] AS key
MATCH (source:`{label}` {`{key}`: key})
USING INDEX SEEK source:`{label}`(`{key}`)
WITH source.`{colours_property}` AS colours
MATCH (model:GmvModel {id: left(colours, 16)})
USING INDEX SEEK model:GmvModel(id)
WHERE model.id = $index OR EXISTS { (index)-[:GMV_HAS]->(model) WHERE index.name = $index }
UNWIND range(model.rounds, $min_rounds, -1) AS depth
WITH depth, left(colours, 16 + 33 * (depth + 1)) AS prefix,
     CASE WHEN depth < model.rounds THEN left(colours, 16 + 33 * (depth + 2)) END AS deeper_prefix
CALL (prefix) {
  MATCH (node:GmvNode)
  USING INDEX SEEK node:GmvNode(colours)
  WHERE node.colours STARTS WITH prefix
  MATCH (view)-[:GMV_HOLDS]->(node)
  WHERE view.ready
  WITH view, node LIMIT $limit
  RETURN collect({view: view, node: node}) AS matches
}
UNWIND range(0, size(matches) - 1) AS rank
WITH depth, deeper_prefix, rank, matches[rank].view AS view, matches[rank].node AS node
WHERE deeper_prefix IS NULL OR NOT node.colours STARTS WITH deeper_prefix
RETURN depth, view.id AS view, view.origin AS graph, node.origin AS node, node.count AS count,
       node.output AS output
ORDER BY depth DESC, rank
LIMIT $limit
