"""What the text of test modules shows, without importing them."""
