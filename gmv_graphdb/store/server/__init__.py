"""A local Neo4j server, downloaded on first use and shared between processes."""
