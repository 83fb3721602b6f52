// For each of $labels on which $feed refreshes $property, the time up to which edits have been written.
UNWIND $labels AS label
MATCH (write:GmvWrite {database: $database, label: label, property: $property})
WHERE write.feed = $feed
RETURN write.checkpoint AS checkpoint
