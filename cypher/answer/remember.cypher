// Store answers until their generation is dropped. An answer's first value stays. Needs the index lock.
UNWIND range(0, size($keys) - 1) AS position
MERGE (answer:GmvAnswer {key: $prefix + $keys[position]})
ON CREATE SET answer.output = $outputs[position], answer.remembered = true
ON MATCH SET answer.remembered = true
