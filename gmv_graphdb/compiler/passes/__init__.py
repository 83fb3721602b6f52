"""Analyses and rewrites that prepare a program for shared execution."""
