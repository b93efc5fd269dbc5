"""Selecting jobs that have no trace, by the import graph."""
