// The properties that an index was the last to write.
MATCH (write:GmvWrite {index: $index})
WHERE write.generation IS NOT NULL
RETURN write.label AS label, write.property AS property, write.generation AS generation,
       write.written_at AS written_at, write.complete AS complete
ORDER BY label, property
