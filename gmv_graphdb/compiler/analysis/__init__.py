"""Derives certificates, fingerprints and error bounds from a traced program."""
