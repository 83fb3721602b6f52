// The nodes that have the given keys, as columns. With $everything, `maps` holds all properties.
UNWIND $keys AS key
MATCH (n:`{label}` {`{key}`: key})
USING INDEX SEEK n:`{label}`(`{key}`)
WHERE NOT n:`{without}`
WITH collect(n) AS nodes, collect(key) AS keys
WITH nodes, keys,
     [name IN $properties | [n IN nodes | n[name]]] AS columns,
     CASE WHEN $everything THEN [n IN nodes | properties(n)] END AS maps
SKIP 0
// A node's properties are deleted after the node, so one that still has its key was read intact.
RETURN keys, columns, maps,
       [i IN CASE WHEN $check_deleted THEN range(0, size(nodes) - 1) ELSE [] END
        WHERE ($everything OR any(column IN columns WHERE column[i] IS NULL))
          AND nodes[i][$key_property] IS NULL] AS deleted
