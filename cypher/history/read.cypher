// A history, with the commit of $version, or the one in force at $time, or else the last.
MATCH (history:GmvHistory {index: $index, name: $name})
WITH history, CASE WHEN $time IS NULL THEN coalesce($version, history.head) ELSE head(COLLECT {
  MATCH (commit:GmvCommit {history: history.id})
  USING INDEX SEEK commit:GmvCommit(history, at, version)
  WHERE commit.at <= $time AND commit.version IS NOT NULL
  RETURN commit.version
  ORDER BY commit.history DESC, commit.at DESC, commit.version DESC
  LIMIT 1
}) END AS version
OPTIONAL MATCH (commit:GmvCommit {history: history.id, version: version})
USING INDEX SEEK commit:GmvCommit(history, version)
RETURN history {.id, .head, .oldest, .swept}, properties(commit) AS commit
