// The published commits from version $first to $last.
MATCH (commit:GmvCommit {history: $history})
USING INDEX SEEK commit:GmvCommit(history, version)
WHERE $first <= commit.version <= $last
RETURN commit {.id, .version, .at, .model, .batches, .nodes, .added, .changed, .removed}
ORDER BY commit.version
