// The key of the target of one relationship. This scans if there is none.
MATCH (n:`{label}`)<-[:`{types}`]-(m:`{far_labels}`)
WHERE NOT n:`{without}` AND NOT m:`{far_without}`
RETURN n.`{key}` AS key
LIMIT 1
