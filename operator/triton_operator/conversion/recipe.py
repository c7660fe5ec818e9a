"""What goes into a conversion and what comes out of it, as plain data."""

from dataclasses import dataclass
from typing import Literal

from triton_operator.api.spec import ModelTask
from triton_operator.errors import Reason, StallingError
from triton_operator.inspection.findings import Example

Converter = Literal["checkpoint", "program", "zipmap"]
"""The modules of this package that the sandbox runs."""


@dataclass(frozen=True)
class Recipe:
    converter: Converter
    path: str
    """The file or folder to convert, in the source."""
    target: str = ""
    """The folder that gets the result."""
    task: ModelTask = ModelTask.TENSORS
    beside: str = ""
    """The folder with a checkpoint's tokeniser or image processor, or with the code that a pickle imports."""
    examples: tuple[Example, ...] = ()
    """What a pickled module is exported on."""


@dataclass(frozen=True)
class Proven:
    difference: float
    """The largest between an answer of the original and that of the converted model."""
    notes: tuple[str, ...]
    preprocessing: str | None = None


def cannot_convert(message: str) -> StallingError:
    return StallingError(Reason.CONVERSION_FAILED, message)
