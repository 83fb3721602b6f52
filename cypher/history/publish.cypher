// Make a commit the next version, unless another commit has overtaken it. The first SET takes the lock.
// Idempotent: it returns the version of commit $id, whether this attempt published it or an earlier one did.
MATCH (history:GmvHistory {index: $index, name: $name})
SET history.locked = true
REMOVE history.locked
WITH history
WHERE history.id = $history
CALL (history) {
  MATCH (history)-[pending:GMV_PENDING]->(commit:GmvCommit)
  WHERE commit.id = $id AND history.head = $parent
  DELETE pending
  REMOVE commit.parent
  SET commit += $commit, commit.history = history.id, commit.version = $parent + 1, history.head = $parent + 1,
      history.labels = history.labels + [label IN $labels WHERE NOT label IN history.labels]
}
MATCH (published:GmvCommit {history: $history, version: $parent + 1})
USING INDEX SEEK published:GmvCommit(history, version)
WHERE published.id = $id
RETURN published.version AS version
