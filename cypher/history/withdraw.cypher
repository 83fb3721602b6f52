// Remove the name from one history of an index, or from all. Readers then can't find it, nor writers publish.
MATCH (history:GmvHistory {index: $index})
WHERE $name IS NULL OR history.name = $name
REMOVE history.name
