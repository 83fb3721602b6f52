"""Inserts, matches, inspects and evicts views: graphs stored with their colours and outputs."""
