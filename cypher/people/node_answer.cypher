// The views' answer for a node of your graph, with the depth matched, as `predict(min_rounds=...)` gives it.
// There is no row without a match, or if the model pools or reads the whole graph.
// $index (text) the index's name, or a generation's id
// {label} (identifier) the node's label
// {key} (identifier) the property that holds its key [default: id]
// {colours_property} (identifier) the property that `write(colours=...)` wrote [default: gmv_colours]
// $node (text) the node's key
// $min_rounds (integer) the minimum depth, by default the model's rounds, which is exact [default: null]
UNWIND [$node] + [number IN [toIntegerOrNull($node)] WHERE number <> $node AND toString(number) = $node] AS key
MATCH (source:`{label}` {`{key}`: key})
USING INDEX SEEK source:`{label}`(`{key}`)
WITH source.`{colours_property}` AS colours
MATCH (model:GmvModel {id: left(colours, 16)})
USING INDEX SEEK model:GmvModel(id)
WHERE model.id = $index OR EXISTS { (index)-[:GMV_HAS]->(model) WHERE index.name = $index }
WITH model, colours, split(split(model.recipe, '"results":')[1], ',"structure":')[0] AS results
WHERE model.certificate = 'local' AND NOT results CONTAINS '["graph",'
CALL (model, colours) {
  UNWIND range(coalesce($min_rounds, model.rounds), model.rounds) AS round
  WITH round, left(colours, 16 + 33 * (round + 1)) AS prefix
  CALL (prefix) {
    MATCH (node:GmvNode)
    USING INDEX SEEK node:GmvNode(colours)
    WHERE node.colours STARTS WITH prefix
    MATCH (view)-[:GMV_HOLDS]->(node)
    WHERE view.ready
    RETURN node LIMIT 1
  }
  RETURN max(round) AS depth
}
WITH results, depth, depth = model.rounds AS is_exact, left(colours, 16 + 33 * (depth + 1)) AS prefix
WHERE depth IS NOT NULL
CALL (prefix) {
  MATCH (node:GmvNode)
  USING INDEX SEEK node:GmvNode(colours)
  WHERE node.colours STARTS WITH prefix
  MATCH (view)-[:GMV_HOLDS]->(node)
  WHERE view.ready
  WITH node LIMIT 129
  RETURN collect(node) AS first_nodes
}
// Of more than 128 approximate matches, sample 8 for each first digit of the next colour.
CALL (prefix, is_exact, first_nodes) {
  UNWIND CASE WHEN NOT is_exact AND size(first_nodes) > 128 THEN range(0, 15) ELSE [] END AS digit
  WITH prefix + '/' + substring('0123456789abcdef', digit, 1) AS stratum
  CALL (stratum) {
    MATCH (node:GmvNode)
    USING INDEX SEEK node:GmvNode(colours)
    WHERE node.colours STARTS WITH stratum
    MATCH (view)-[:GMV_HOLDS]->(node)
    WHERE view.ready
    RETURN node LIMIT 8
  }
  RETURN collect(node) AS sample
}
WITH results, depth, is_exact,
     [node IN CASE WHEN is_exact THEN first_nodes[..1] WHEN sample = [] THEN first_nodes ELSE sample END
      WHERE node.output IS NOT NULL] AS nodes
WHERE nodes <> []
// Each result is written as ["node",TYPE,"DTYPE",[SHAPE]]. Mark the output columns of integer results.
WITH depth, is_exact, nodes, results, reduce(mask = [], fields IN [
  result IN tail(split(results, '["node",'))
  WHERE nodes[0].type IS NULL OR result STARTS WITH '"' + nodes[0].type + '",' | split(result, '"')
] | mask + [column IN range(1, reduce(width = 1, part IN split(replace(replace(fields[-1], '[', ''), ']', ''), ',') |
  width * coalesce(toIntegerOrNull(part), 1))) | NOT fields[-2] CONTAINS 'float']) AS mask
WITH depth, is_exact, nodes, range(0, size(nodes[0].output) - 1) AS columns, mask,
     NOT results CONTAINS 'float' AS has_only_integers
WITH depth, is_exact, nodes, columns,
     [column IN columns | coalesce(mask[column], has_only_integers)] AS is_integer
// Integer columns take the weighted mode, and the others the weighted mean.
CALL (nodes, columns, is_integer) {
  UNWIND nodes AS node
  WITH node, node.output AS output
  WITH node, [column IN columns | CASE WHEN is_integer[column] THEN output[column] ELSE 0 END] AS values
  WITH values, sum(node.count) AS votes
  RETURN values AS mode ORDER BY votes DESC, values LIMIT 1
}
WITH depth, is_exact, nodes, columns, is_integer, mode, [node IN nodes | node {.count, .output}] AS matches,
     reduce(total = 0, node IN nodes | total + node.count) AS total_count
RETURN [column IN columns | CASE
         WHEN is_integer[column] THEN mode[column]
         WHEN size(matches) = 1 THEN matches[0].output[column]
         ELSE reduce(total = 0.0, each IN matches | total + each.count * each.output[column]) / total_count
       END] AS output,
       depth, CASE WHEN is_exact THEN 'view_exact' ELSE 'view_approx' END AS route
