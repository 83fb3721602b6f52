"""Decides whether a model would still record the same program."""
