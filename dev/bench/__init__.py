"""Benchmarks. `python -m dev.bench` runs them all."""
