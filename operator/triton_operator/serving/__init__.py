"""Triton's HTTP API, over a set of replicas."""
