"""Runs a model's Python on proxy tensors and records its ATen operations."""
