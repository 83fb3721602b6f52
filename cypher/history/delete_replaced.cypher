// Delete the states that those of one batch replaced, and with them the batch's tombstones.
MATCH (state:GmvState {batch: $batch})
USING INDEX SEEK state:GmvState(batch)
WITH state, COLLECT {
  MATCH (earlier:GmvState {series: state.series, node: state.node})
  USING INDEX SEEK earlier:GmvState(series, node, version)
  WHERE earlier.version < state.version
  RETURN earlier
} + CASE WHEN state.output IS NULL THEN [state] ELSE [] END AS spent
FOREACH (each IN spent | DELETE each)
