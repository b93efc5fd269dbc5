"""The pandas tables and queries behind `stats`."""
