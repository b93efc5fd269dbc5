"""The runner's side of the warm servers: what they should import, and which one a process forks from."""
