"""The steps of the use cases. Each gathers inputs, calls the packages below, and returns a value."""
