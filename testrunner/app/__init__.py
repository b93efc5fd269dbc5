"""The use cases, one in each file. They read top to bottom, and `steps/` holds the steps that they share."""
