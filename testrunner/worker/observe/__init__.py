"""Watching what a test process runs, for traces and for coverage."""
