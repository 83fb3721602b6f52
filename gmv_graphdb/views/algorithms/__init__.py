"""Algorithms over arrays that extract, minimise and select views."""
