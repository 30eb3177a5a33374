"""Checks and timings that need a GPU. Without one they run on the CPU."""
