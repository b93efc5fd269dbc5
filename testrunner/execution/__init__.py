"""Scheduling, launching and supervising jobs."""
