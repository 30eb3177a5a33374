"""Resuming a trainer from a snapshot. `pipeline.resume_trainer` lists the steps in order."""
