"""The `watch` use case: --changed, again after each save."""
