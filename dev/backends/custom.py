"""Builds custom.c, a backend that answers OUTPUT = INPUT * factor."""

import os
import subprocess
from pathlib import Path

BACKEND = "scale"
LIBRARY = f"libtriton_{BACKEND}.so"
CONFIG = f"""\
backend: "{BACKEND}"
input {{ name: "INPUT" data_type: TYPE_FP32 dims: [-1] }}
output {{ name: "OUTPUT" data_type: TYPE_FP32 dims: [-1] }}
"""


def build(target: Path, factor: int) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", "-O1", "-Wall", f"-DFACTOR={factor}"]
    subprocess.run(
        [os.environ.get("CC", "cc"), *flags, "-o", target, Path(__file__).with_suffix(".c")], check=True
    )
    return target
