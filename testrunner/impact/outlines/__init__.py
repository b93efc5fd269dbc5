"""Outlines: a Python file cut into parts, so that an edit can be narrowed to the parts that it changes."""
