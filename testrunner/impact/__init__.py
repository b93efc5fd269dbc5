"""Selection by change: deciding which jobs a set of changed files can affect."""
