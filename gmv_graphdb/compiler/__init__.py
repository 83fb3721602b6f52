"""Traces a model into a program, and analyses and optimises that program."""
