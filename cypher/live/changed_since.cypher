// The nodes whose timestamp, a zoned datetime or epoch milliseconds, is at least $since.
// Equal instants are ordered by their time zone, so the datetime bound is a millisecond earlier.
MATCH (n:`{label}`)
USING INDEX SEEK n:`{label}`(`{timestamp}`)
WHERE n.`{timestamp}` >= datetime({epochMillis: $since - 1}) AND NOT n:`{without}`
RETURN n.`{key}` AS key, n.`{timestamp}`.epochMillis AS milliseconds
UNION ALL
MATCH (n:`{label}`)
USING INDEX SEEK n:`{label}`(`{timestamp}`)
WHERE n.`{timestamp}` >= $since AND NOT n:`{without}`
RETURN n.`{key}` AS key, n.`{timestamp}` AS milliseconds
