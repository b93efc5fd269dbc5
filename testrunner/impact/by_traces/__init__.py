"""Selecting jobs by what they ran, loaded and read when they were recorded."""
