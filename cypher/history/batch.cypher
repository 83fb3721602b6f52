// The states of one batch as columns, with their outputs if $outputs.
MATCH (state:GmvState {batch: $batch})
USING INDEX SEEK state:GmvState(batch)
WITH collect(state) AS states
RETURN $request_id AS request_id,
       head(states).series AS series,
       [state IN states | state.node] AS nodes,
       [state IN states | state.key] AS keys,
       [state IN states | CASE WHEN $outputs THEN state.output END] AS outputs,
       [state IN states | state.key IS NULL AND state.output IS NULL] AS removed
