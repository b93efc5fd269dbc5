"""A test runner and CI orchestrator. Test processes import this package, so it imports nothing.

PYTEST_DONT_REWRITE: this package is imported before pytest loads it as a plugin, and pytest would warn.
"""

__version__ = "0.3.0"
