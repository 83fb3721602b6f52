// Store answers for new views, and increment their reference counts. Needs the index lock.
UNWIND range(0, size($keys) - 1) AS position
MERGE (answer:GmvAnswer {key: $keys[position]})
ON CREATE SET answer.output = $outputs[position], answer.views = $views[position]
ON MATCH SET answer.views = coalesce(answer.views, 0) + $views[position]
