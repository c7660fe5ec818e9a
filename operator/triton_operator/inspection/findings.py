"""What goes into an inspection and what comes out of it, as plain data."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from triton_operator.api.tensors import DataType, Tensor

VARIABLE = -1
GATHERED_ROWS = 16
"""The most rows that the batcher gathers from separate requests."""
MOST_ROWS = 1024
"""The most rows of one request."""
WRAPPER_SOURCE = "triton_operator_wrapper"
"""The extra file of a TorchScript archive that marks it as a wrapper, and holds its source."""


@dataclass(frozen=True)
class Port:
    """An input or output of a model."""

    name: str
    data_type: DataType
    shape: tuple[int, ...]
    """The whole shape, batch axis included."""


@dataclass(frozen=True)
class Example(Port):
    """An input to run a model on. Sizes are guessed for variable axes, and values made up if it has none."""

    data: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        data = None if tensor.data is None else tuple(tensor.data)
        return cls(tensor.name, "STRING" if tensor.is_text else tensor.data_type, tuple(tensor.shape), data)


class Batching(StrEnum):
    SAFE = "Safe"
    UNPROVEN = "Unproven"
    MIXES_ROWS = "MixesRows"
    """It answers row for row, but a row's answer depends on the rest of the batch."""
    NO_BATCH_AXIS = "NoBatchAxis"


class Naming(StrEnum):
    """How the backend matches a config's tensors to the model's."""

    ARGUMENTS = "Arguments"
    """Inputs by forward's names, NAME__INDEX or order. Outputs by NAME__INDEX or order."""
    KEYS = "Keys"
    """Inputs are the keys of forward's only argument. Outputs as above."""
    ORDER = "Order"
    NAMES = "Names"


@dataclass(frozen=True)
class Findings:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    batching: Batching
    batching_evidence: str
    deterministic: bool
    naming: Naming = Naming.ARGUMENTS
    named_outputs: bool = False
    """The model named its outputs, so a config that swaps two names is wrong."""
    wrapper: str | None = None
    """TorchScript source of the forward method to serve the model through."""
    used_hints: bool = False
    notes: tuple[str, ...] = ()
    sample_shapes: tuple[tuple[int, ...], ...] = ()
    """The shapes of the inputs on which the model first ran."""
    max_rows: int = MOST_ROWS
    limits_rows: bool = False
    """The file itself fails on more than `max_rows`, which is otherwise only what was proven."""
    not_finite: str | None = None
    """Where NaN or infinity was found."""
    in_training_mode: bool = False
    """A batch norm takes its statistics from the request."""
    needs_cpu: bool = False
    """The graph names the CPU, and so fails on inputs that are on a GPU."""
    architecture: str | None = None
    """Identifies the graph and the shapes of its weights, but not their values."""
    optional_inputs: tuple[str, ...] = ()
    """Those with a default in the file. They are not among `inputs`."""
    scalars: tuple[str, ...] = ()
    """The tensors that have no axis in the file, and the shape [1] here."""
    fixed_axis: bool = False
    """The file itself fixes a first axis, so the backend refuses any config that batches."""
    gives_one_row: bool = False
    gathers: bool = True
    """The backend can answer several requests in one run."""

    @property
    def unsafe_to_batch(self) -> bool:
        return self.batching in (Batching.MIXES_ROWS, Batching.NO_BATCH_AXIS)
