// At most $limit relationships into the nodes with keys from $first to $last, as columns.
// An end without a key gives [], because collect() would drop a null.
MATCH (n:`{label}`)
USING INDEX SEEK n:`{label}`(`{key}`)
WHERE $first <= n.`{key}` <= $last AND NOT n:`{without}`
WITH n SKIP 0
MATCH (n)<-[r:`{types}`]-(m)
// The CASE hides the labels from the planner, which may otherwise scan them once for each n.
WHERE CASE WHEN m:`{far_labels}` THEN NOT m:`{far_without}` ELSE false END
WITH coalesce(n.`{key}`, []) AS near, coalesce(m.`{far_key}`, []) AS far,
     CASE WHEN $properties <> [] THEN r END AS r
LIMIT $limit
WITH collect(near) AS near, collect(far) AS far, collect(r) AS edges
WITH near, far, edges, [name IN $properties | [r IN edges | r[name]]] AS columns
SKIP 0
// A relationship's properties are deleted after it, so the nulls of one that still exists are real.
RETURN near, far, columns, COLLECT {
  UNWIND CASE WHEN $check_deleted THEN range(0, size(edges) - 1) ELSE [] END AS i
  WITH i, edges[i] AS r
  WHERE any(column IN columns WHERE column[i] IS NULL)
  WITH i, r SKIP 0
  WHERE NOT EXISTS { MATCH ()-[r]->() }
  RETURN i
} AS deleted
