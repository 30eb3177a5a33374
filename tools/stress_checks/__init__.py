"""Seeded stress tests with time limits, one module per check. `tools/stress` runs them."""
