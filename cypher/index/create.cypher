// Create the index if it is absent, and hold its lock until the transaction ends.
MERGE (index:GmvIndex {name: $name})
ON CREATE SET index.format = $format, index.created_at = datetime()
SET index.locked_at = datetime.realtime()
RETURN index.format AS format
