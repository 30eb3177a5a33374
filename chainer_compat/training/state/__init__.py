"""Getting and setting the state of a running trainer's objects."""
