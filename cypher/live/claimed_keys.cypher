// The nodes that were claimed and not released, as after a kill. Rows stream, so any number fits in the heap.
MATCH (n:`{claimed}`)
WITH n SKIP 0
// The CASE hides the label from the planner, which may otherwise scan it.
WHERE CASE WHEN n:`{label}` THEN NOT n:`{without}` ELSE false END
RETURN n.`{key}` AS key
