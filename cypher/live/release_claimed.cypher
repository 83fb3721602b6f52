// Remove the claim from the nodes with the given keys, whose refresh is written.
UNWIND $keys AS key
MATCH (n:`{label}` {`{key}`: key})
USING INDEX SEEK n:`{label}`(`{key}`)
WHERE NOT n:`{without}`
REMOVE n:`{claimed}`
