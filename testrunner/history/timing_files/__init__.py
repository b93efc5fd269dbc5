"""Reading and writing timing files: ours, and those of other tools."""
