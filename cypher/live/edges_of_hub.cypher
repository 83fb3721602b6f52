// Every relationship into ($incoming) or out of one node. Rows stream, so any degree fits in the heap.
MATCH (n:`{label}` {`{key}`: $key})
USING INDEX SEEK n:`{label}`(`{key}`)
WHERE NOT n:`{without}`
WITH n SKIP 0
MATCH (n)-[r:`{types}`]-(m)
// The CASE hides the labels from the planner, which may otherwise scan them once for each n.
WHERE CASE WHEN m:`{far_labels}` THEN NOT m:`{far_without}` ELSE false END
  AND n = CASE WHEN $incoming THEN endNode(r) ELSE startNode(r) END
WITH r, coalesce(m.`{far_key}`, []) AS far, [name IN $properties | r[name]] AS values
SKIP 0
// A relationship's properties are deleted after it, so the nulls of one that still exists are real.
WHERE CASE WHEN all(value IN values WHERE value IS NOT NULL) THEN true
           ELSE EXISTS { MATCH ()-[r]->() } END
RETURN far, values
