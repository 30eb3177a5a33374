"""Starting a new run from a file of weights."""
