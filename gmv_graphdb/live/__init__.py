"""Graphs that live in Neo4j: reading them in place, point queries and write-back."""

from gmv_graphdb.live.graph import LiveGraph as LiveGraph
