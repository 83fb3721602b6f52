// Record that $feed refreshes $property, up to $checkpoint. An $is_exclusive feed serves one property only.
UNWIND $labels AS label
MATCH (write:GmvWrite {database: $database, label: label, property: $property})
SET write.feed = $feed, write.checkpoint = $checkpoint
WITH write
WHERE $is_exclusive
MATCH (other:GmvWrite {database: $database, label: write.label, feed: $feed})
WHERE other <> write
REMOVE other.feed, other.checkpoint
