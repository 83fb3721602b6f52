// The outputs of nodes at a version, or null for an absent node, and their keys if $with_keys. A state counts
// only if the commit published under its version wrote it. `oldest` is read last, to show a concurrent expiry.
WITH [node IN $nodes | head(COLLECT {
  MATCH (state:GmvState {series: $series, node: node})
  USING INDEX SEEK state:GmvState(series, node, version)
  WHERE state.version <= $version AND EXISTS {
    MATCH (commit:GmvCommit {history: $history, version: state.version})
    USING INDEX SEEK commit:GmvCommit(history, version)
    WHERE state.batch STARTS WITH commit.id
  }
  RETURN state
  ORDER BY state.series DESC, state.node DESC, state.version DESC
  LIMIT 1
})] AS states
WITH [state IN states | state.output] AS outputs,
     CASE WHEN $with_keys THEN [state IN states | state.key] ELSE [] END AS keys
SKIP 0
MATCH (history:GmvHistory {index: $index, name: $name})
WHERE history.id = $history
RETURN outputs, keys, history.oldest AS oldest, $request_id AS request_id
