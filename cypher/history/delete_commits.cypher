// Delete some of the commits before version $before that have no states left.
MATCH (commit:GmvCommit {history: $history})
USING INDEX SEEK commit:GmvCommit(history, version)
WHERE commit.version < $before AND NOT EXISTS {
  MATCH (state:GmvState) USING INDEX SEEK state:GmvState(batch) WHERE state.batch STARTS WITH commit.id
}
WITH commit LIMIT $limit
DELETE commit
RETURN count(*) AS deleted
