// Add one batch of states to a commit, unless another commit has overtaken it. Idempotent.
// Outputs are sent once each and indexed by $picks. A state without an output marks its node as removed.
// The MERGE locks an entry of a unique index until the transaction ends. A retry therefore waits for an earlier
// attempt at the same batch, while different batches are written in parallel.
MERGE (lock:GmvCommit {history: $batch, version: 0})
DELETE lock
WITH count(*) AS locks
MATCH (history:GmvHistory {index: $index, name: $name})
WHERE history.id = $history AND history.head = $parent
WITH EXISTS { MATCH (state:GmvState {batch: $batch}) USING INDEX SEEK state:GmvState(batch) } AS duplicate
CALL (duplicate) {
  UNWIND CASE WHEN duplicate THEN [] ELSE range(0, size($nodes) - 1) END AS i
  CREATE (:GmvState {series: $series, node: $nodes[i], version: $parent + 1, batch: $batch,
                     key: $keys[$picks[i]], output: $outputs[$picks[i]]})
}
RETURN sum(size($nodes)) AS count
