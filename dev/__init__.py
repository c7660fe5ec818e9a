"""The local stack, the demo and the benchmarks. None of this is in the wheel."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
