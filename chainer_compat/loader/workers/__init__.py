"""Running fetch tasks, in worker processes or in the main process."""
