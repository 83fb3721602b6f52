// Which labels each relationship type may join. It comes from Neo4j's counters, which cover one endpoint each,
// so it can name a pair of labels that no relationship joins.
CALL db.schema.visualization() YIELD nodes, relationships
RETURN nodes, relationships
