"""Memory and GPUs: what a machine has, what jobs use and will need, and what happens when they run out."""
