"""Selectors, variants, sharding and ordering: pure functions from inputs to a plan."""
