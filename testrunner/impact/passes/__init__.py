"""What --changed remembers: each job's passes on this machine, as traces."""
