// The first $limit nodes from the key $first on, as columns. With $everything, `maps` holds all properties.
MATCH (n:`{label}`)
USING INDEX SEEK n:`{label}`(`{key}`)
WHERE n.`{key}` >= $first AND NOT n:`{without}`
WITH n, n.`{key}` AS key
ORDER BY key
LIMIT $limit
WITH collect(n) AS nodes, collect(key) AS keys
RETURN keys,
       [name IN $properties | [n IN nodes | n[name]]] AS columns,
       CASE WHEN $everything THEN [n IN nodes | properties(n)] END AS maps
