"""The runner's side of the slots, which start a pytest session once and hold its fixtures for job after job."""
