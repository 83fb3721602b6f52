// Record a pending commit, so that its states can be found and deleted if it is never published.
// Idempotent. The first SET takes the lock. After publication `head` differs, so a late duplicate does nothing.
MATCH (history:GmvHistory {index: $index, name: $name})
SET history.locked = true
REMOVE history.locked
WITH history
WHERE history.id = $history AND history.head = $parent
MERGE (history)-[:GMV_PENDING]->(:GmvCommit {id: $id, parent: $parent})
