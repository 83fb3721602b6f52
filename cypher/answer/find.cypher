// The stored answers among the keys, as columns in one row: a row for each hit costs three times as much.
// With $check_remembered, `evictable` lists the hits that would be deleted with their last view.
UNWIND range(0, size($keys) - 1) AS position
MATCH (answer:GmvAnswer {key: $prefix + $keys[position]})
USING INDEX SEEK answer:GmvAnswer(key)
// An answer that is being deleted reads as null, and `collect` skips nulls: keep the columns aligned.
WITH position, answer, answer.output AS output
WHERE output IS NOT NULL
WITH collect(position) AS positions, collect(output) AS outputs,
     collect(CASE WHEN $check_remembered AND answer.remembered IS NULL THEN position END) AS evictable
RETURN positions, outputs, evictable, $request_id AS request_id
