// Delete the records of the properties that an index was the last to write.
MATCH (write:GmvWrite {index: $index})
DELETE write
