"""The process that --keep-warm and `watch` leave running, and how a command reaches it."""
