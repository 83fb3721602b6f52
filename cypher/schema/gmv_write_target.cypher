// One record for each written property of a label in a database.
CREATE CONSTRAINT gmv_write_target IF NOT EXISTS
FOR (write:GmvWrite) REQUIRE (write.database, write.label, write.property) IS UNIQUE
