// Give each node of $keys its value from $values, which are sent once each and indexed by $inverse.
UNWIND range(0, size($keys) - 1) AS i
MATCH (n:`{label}` {`{key}`: $keys[i]})
USING INDEX SEEK n:`{label}`(`{key}`)
WHERE NOT n:`{without}`
SET n.`{property}` = $values[$inverse[i]]
RETURN count(n) AS count
