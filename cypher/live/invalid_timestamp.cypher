// One timestamp that live/changed_since would misread: text, a time without a zone, or a number in other units.
UNWIND [['', null], [date('0001-01-01'), null], [localdatetime('0001-01-01T00:00'), null], [1e8, 1e11], [1e14, null]]
       AS bounds
CALL (bounds) {
  MATCH (n:`{label}`)
  USING INDEX SEEK n:`{label}`(`{timestamp}`)
  WHERE n.`{timestamp}` >= bounds[0]
  RETURN n, n.`{timestamp}` AS value
  ORDER BY value
  LIMIT 1
}
WITH n, value, bounds
WHERE bounds[1] IS NULL OR value < bounds[1]
RETURN n.`{key}` AS key, toString(value) AS value
LIMIT 1
