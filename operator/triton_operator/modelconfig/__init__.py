"""Triton's ModelConfig: parse, merge, validate and render."""
