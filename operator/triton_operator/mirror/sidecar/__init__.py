"""The side of a Triton pod: `triton-operator mirror`."""
