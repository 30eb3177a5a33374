"""Timings beside the peers, one module per suite. `tools/bench` runs them."""
