"""`--auto-resume`: choosing the snapshot to resume from, and saving on a signal."""
