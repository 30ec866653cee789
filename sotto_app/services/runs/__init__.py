"""Starting, executing and steering runs."""
