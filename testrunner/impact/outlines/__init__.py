"""Cutting a Python file into parts, so that an edit can be told from the rest of its file."""
