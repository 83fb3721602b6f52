"""Histories: the outputs of a changing graph, kept as the states that changed."""
