"""Bounds on what one model may cost. Each has a flag, which its LimitExceeded message names."""

from dataclasses import dataclass

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Limits:
    max_files: int = 100_000
    max_unpacked_bytes: int = 1024 * GIB
    max_config_bytes: int = MIB
    max_tensor_elements: int = 100_000_000
    max_inspection_seconds: float = 600
    max_inspection_memory_bytes: int = 16 * GIB
