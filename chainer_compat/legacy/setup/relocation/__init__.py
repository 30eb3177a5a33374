"""`relocate`: rewriting the paths in an experiment that has been moved."""
