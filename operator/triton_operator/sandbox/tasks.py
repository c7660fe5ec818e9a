"""What crosses the sandbox's boundary. All of it is JSON, and what comes back is not trusted."""

from enum import StrEnum
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from triton_operator.api.spec import Format
from triton_operator.api.tensors import ModelTest
from triton_operator.conversion.recipe import Proven, Recipe
from triton_operator.errors import Reason
from triton_operator.inspection.findings import Example, Findings
from triton_operator.limits import MIB, Limits

MAX_REPLY_BYTES = MIB
CONVERTED = "converted"
WRITE_GRAPHS = ("checkpoint", "program")
"""The converters that export an ONNX graph from torch. Only such a graph can be rewritten to FP16."""


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


class Task(_Message):
    """`inspect` gives findings. `wrap` and `record` write a file to scratch. `test` only succeeds or fails.

    With a recipe, `screen` only succeeds or fails, and `convert` writes files to CONVERTED in scratch.
    """

    action: Literal["inspect", "wrap", "record", "test", "screen", "convert"]
    model: Path
    """The model's main file, whose folder is readable, or the folder that a recipe's paths start from."""
    format: Format = Format.OTHER
    recipe: Recipe | None = None
    in_fp16: bool = False
    """The recipe's graph is to be rewritten to compute in FP16."""
    examples: tuple[Example, ...] = ()
    hints: tuple[Example, ...] = ()
    """The inputs that a config or a test declares, for a file that does not reveal its own."""
    prefer_hints: bool = False
    """Over the inputs that a TorchScript file recorded."""
    outputs: tuple[str, ...] = ()
    """The only outputs of an ONNX file to look at, if not all."""
    findings: Findings | None = None
    config: str = ""
    tests: tuple[ModelTest, ...] = ()


class Order(_Message):
    """A task for a worker, with the limits under which it runs."""

    task: Task
    scratch: Path
    limits: Limits
    max_file_bytes: int
    confine: bool
    use_landlock: bool


class Reply(_Message):
    """A worker's result, or else why its task failed."""

    findings: Findings | None = None
    proven: Proven | None = None
    reason: Reason | None = None
    message: str = ""
    out_of_memory: bool = False
    cannot_check: bool = False


class Ending(StrEnum):
    """The first line of an answer. The process that watches the model writes it, so it can be trusted."""

    FINISHED = "finished"
    CRASHED = "crashed"
    KILLED = "killed"
    TOO_SLOW = "slow"
    TOO_LARGE = "large"
    WROTE_TOO_MUCH = "wrote"
    TOO_TALKATIVE = "talkative"
