"""The files in a trainer's output directory."""
