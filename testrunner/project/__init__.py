"""What the project has on disk: its settings, files, installed packages, source text and imports."""
