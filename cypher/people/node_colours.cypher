// The colours that were written on a node of your graph, and the generation that they belong to.
// {label} (identifier) the node's label
// {key} (identifier) the property that holds its key [default: id]
// {colours_property} (identifier) the property that `write(colours=...)` wrote [default: gmv_colours]
// $node (text) the node's key
UNWIND [$node] + [number IN [toIntegerOrNull($node)] WHERE number <> $node AND toString(number) = $node] AS key
MATCH (source:`{label}` {`{key}`: key})
USING INDEX SEEK source:`{label}`(`{key}`)
WITH source.`{colours_property}` AS colours
WHERE colours IS :: STRING NOT NULL
RETURN left(colours, 16) AS generation, colours
