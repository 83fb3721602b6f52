// One row if the node with $key is the target of a relationship.
MATCH (n:`{label}` {`{key}`: $key})
USING INDEX SEEK n:`{label}`(`{key}`)
WHERE NOT n:`{without}`
WITH n SKIP 0
MATCH (n)<-[:`{types}`]-(m)
// The CASE hides the labels from the planner, which may otherwise scan them once for each n.
WHERE CASE WHEN m:`{far_labels}` THEN NOT m:`{far_without}` ELSE false END
RETURN true AS found
LIMIT 1
