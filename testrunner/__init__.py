"""A test runner and CI orchestrator. Test processes import this package, so it imports nothing."""
