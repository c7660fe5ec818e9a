"""Turns checkpoints and exported programs into files that Triton loads, and proves that they answer alike."""
