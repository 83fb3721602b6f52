// Wait until every index can serve queries.
CALL db.awaitIndexes(900)
