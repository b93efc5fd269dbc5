"""Every view of a run, derived from its events or its record."""
