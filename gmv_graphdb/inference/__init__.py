"""Resolves batches of graphs to answers: from the cache, from Neo4j or by the model."""
