"""The `diagnose` use cases: why one case fails, and how a run differs from plain pytest's."""
