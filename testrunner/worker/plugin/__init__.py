"""Starting the project's pytest, and the plugins that we give it."""
