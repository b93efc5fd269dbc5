"""Making, storing and combining the traces that `--record` takes."""
