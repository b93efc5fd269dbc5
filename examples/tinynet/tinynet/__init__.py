"""A very small network and its training loop, for trying testrunner on."""
