// The commits that can never be published, because the head has advanced since they began.
// Without the lock, a commit could look overtaken by its own publication.
MATCH (history:GmvHistory {index: $index, name: $name})
WHERE EXISTS { (history)-[:GMV_PENDING]->() }
SET history.locked = true
REMOVE history.locked
WITH history
MATCH (history)-[:GMV_PENDING]->(commit:GmvCommit)
WHERE commit.parent < history.head
RETURN commit.id AS id
