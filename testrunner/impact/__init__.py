"""Which jobs a change can reach."""
