"""One file for each command, which reads top to bottom. `steps/` holds the steps that they share."""
