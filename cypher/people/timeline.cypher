// Every state that a node has had in a history, oldest first.
// A null output means that the node was removed in that version.
// $index (text) the index's name
// $history (text) the history's name
// $node (text) the node's key
// $label (text) the node's label, if the graph has several [default: null]
MATCH (history:GmvHistory {index: $index, name: $history})
UNWIND [label IN history.labels WHERE label = coalesce($label, label)] AS label
UNWIND [$node] + [number IN [toIntegerOrNull($node)] WHERE number <> $node AND toString(number) = $node] AS node
MATCH (state:GmvState {series: history.id + label, node: node})
USING INDEX SEEK state:GmvState(series, node, version)
WHERE state.version IS NOT NULL
MATCH (commit:GmvCommit {history: history.id, version: state.version})
WHERE state.batch STARTS WITH commit.id
RETURN label, node, commit.version AS version, commit.at AS at, state.output AS output
ORDER BY label, version
