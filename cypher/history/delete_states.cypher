// Delete some of the states of the commit, or the history, whose id is $prefix.
MATCH (state:GmvState)
USING INDEX SEEK state:GmvState(batch)
WHERE state.batch STARTS WITH $prefix
WITH state LIMIT $limit
DELETE state
RETURN count(*) AS deleted
