// Decrement reference counts. An answer is deleted with its last view, unless remembered. Needs the index lock.
UNWIND range(0, size($keys) - 1) AS position
MATCH (answer:GmvAnswer {key: $keys[position]})
USING INDEX SEEK answer:GmvAnswer(key)
SET answer.views = nullIf(answer.views - $views[position], 0)
WITH answer
WHERE answer.views IS NULL AND answer.remembered IS NULL
DELETE answer
