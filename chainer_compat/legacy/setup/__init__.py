"""What the commands `setup` and `doctor` do."""
