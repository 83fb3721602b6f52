// The other nodes of its label that match a node of your graph, each once, deepest first.
// {label} (identifier) the node's label
// {key} (identifier) the property that holds its key [default: id]
// {colours_property} (identifier) the property that `write(colours=...)` wrote [default: gmv_colours]
// $node (text) the node's key
// $min_rounds (integer) the minimum depth [default: 0]
// $limit (integer) the maximum row count [default: 10]
UNWIND [$node] + [number IN [toIntegerOrNull($node)] WHERE number <> $node AND toString(number) = $node] AS key
MATCH (source:`{label}` {`{key}`: key})
USING INDEX SEEK source:`{label}`(`{key}`)
WITH source, source.`{colours_property}` AS colours
WHERE colours IS :: STRING NOT NULL
WITH source, colours, size(split(colours, '/')) - 2 AS rounds
UNWIND range(rounds, $min_rounds, -1) AS depth
WITH source, depth, left(colours, 16 + 33 * (depth + 1)) AS prefix,
     CASE WHEN depth < rounds THEN left(colours, 16 + 33 * (depth + 2)) END AS deeper_prefix
CALL (source, prefix) {
  MATCH (other:`{label}`)
  USING INDEX SEEK other:`{label}`(`{colours_property}`)
  WHERE other.`{colours_property}` STARTS WITH prefix AND other <> source
  RETURN other LIMIT $limit
}
WITH depth, deeper_prefix, other
WHERE deeper_prefix IS NULL OR NOT other.`{colours_property}` STARTS WITH deeper_prefix
RETURN depth, other.`{key}` AS node
ORDER BY depth DESC, node
LIMIT $limit
