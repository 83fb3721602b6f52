// The id of the database's store, which is the same at every address.
CALL db.info() YIELD id
RETURN id
