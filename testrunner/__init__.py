"""A test runner and CI orchestrator. Test processes import this package, so it imports nothing.

PYTEST_DONT_REWRITE: it is imported before pytest meets its entry point, which would give a warning.
"""
