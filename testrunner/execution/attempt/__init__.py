"""One attempt at a job: starting its processes, watching them, and judging what they wrote."""
