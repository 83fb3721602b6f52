// A node's output in a history, as of a time.
// No row means that the node was not in the graph then, or that the time is before the oldest version.
// $index (text) the index's name
// $history (text) the history's name
// $node (text) the node's key
// $time (time) the time to query, by default the last version [default: null]
// $label (text) the node's label, if the graph has several [default: null]
MATCH (history:GmvHistory {index: $index, name: $history})
// Equal instants are ordered by time zone, so the bound is exclusive and in UTC.
WITH history, datetime({datetime: datetime(coalesce($time, '9999-12-31T00:00Z')), timezone: 'Z'})
              + duration({nanoseconds: 1}) AS bound
CALL (history, bound) {
  MATCH (commit:GmvCommit {history: history.id})
  USING INDEX SEEK commit:GmvCommit(history, at, version)
  WHERE commit.at < bound AND commit.version IS NOT NULL
  RETURN commit AS current
  ORDER BY commit.history DESC, commit.at DESC, commit.version DESC
  LIMIT 1
}
UNWIND [label IN history.labels WHERE label = coalesce($label, label) AND current.version >= history.oldest] AS label
UNWIND [$node] + [number IN [toIntegerOrNull($node)] WHERE number <> $node AND toString(number) = $node] AS node
CALL (history, current, label, node) {
  MATCH (state:GmvState {series: history.id + label, node: node})
  USING INDEX SEEK state:GmvState(series, node, version)
  WHERE state.version <= current.version AND EXISTS {
    MATCH (commit:GmvCommit {history: history.id, version: state.version})
    WHERE state.batch STARTS WITH commit.id
  }
  RETURN state
  ORDER BY state.series DESC, state.node DESC, state.version DESC
  LIMIT 1
}
WITH label, node, current, state
WHERE state.output IS NOT NULL
RETURN label, node, current.version AS version, current.at AS at, state.output AS output
