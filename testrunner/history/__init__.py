"""Stores, estimates, foreign timing formats and statistics."""
