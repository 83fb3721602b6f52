// The token of the last write that started on each of $targets.
UNWIND $targets AS target
MATCH (write:GmvWrite {database: $database, label: target.label, property: target.property})
RETURN collect(write.token) AS tokens
