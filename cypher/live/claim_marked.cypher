// Move the marker of up to $limit nodes to a second label, which stays until their refresh is written.
// The REMOVE waits for any open transaction that has set the marker again, so the refresh sees its edit.
MATCH (n:`{marker}`)
WITH n SKIP 0
// The CASE hides the label from the planner, which may otherwise scan it.
WHERE CASE WHEN n:`{label}` THEN NOT n:`{without}` ELSE false END
WITH n LIMIT $limit
REMOVE n:`{marker}`
SET n:`{claimed}`
RETURN collect(coalesce(n.`{key}`, [])) AS keys
