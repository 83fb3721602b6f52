// Create a history if it is absent. `head` is its last version, and `oldest` the first that has not expired.
MERGE (history:GmvHistory {index: $index, name: $name})
ON CREATE SET history.id = $id, history.head = 0, history.oldest = 1, history.swept = 0, history.labels = []
