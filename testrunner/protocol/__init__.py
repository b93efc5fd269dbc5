"""What the runner and the test processes share. It imports only the standard library."""
