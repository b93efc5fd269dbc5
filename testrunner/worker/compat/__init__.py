"""Every use that test processes make of a private name of another library or of CPython.

Each file checks that the names are there, and otherwise takes a slower way that works.
"""
