"""A model's signature, which is its tensors as clients see them, and the changes to it that break clients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triton_operator.modelconfig.proto import ModelConfig, type_name


@dataclass(frozen=True)
class TensorSignature:
    """One input or output, as clients see it."""

    name: str
    data_type: str
    """The type's name, such as FP32. Empty if the config leaves it for Triton to complete."""
    shape: tuple[int, ...]
    """The whole shape, with -1 for the batch axis. Empty if the config leaves it for Triton to complete."""
    optional: bool = False

    @property
    def api_type(self) -> str:
        """The type's name in a request, where the config's STRING is BYTES."""
        return "BYTES" if self.data_type == "STRING" else self.data_type

    @property
    def is_known(self) -> bool:
        return bool(self.data_type and self.shape)


@dataclass(frozen=True)
class Signature:
    """A model's inputs, outputs and largest batch."""

    inputs: tuple[TensorSignature, ...]
    outputs: tuple[TensorSignature, ...]
    max_batch_size: int

    @property
    def is_known(self) -> bool:
        tensors = self.inputs + self.outputs
        return bool(self.inputs and self.outputs) and all(tensor.is_known for tensor in tensors)


def signature_of(config: ModelConfig) -> Signature:
    batch_axis = (-1,) if config.max_batch_size > 0 else ()

    def describe(tensor: Any, optional: bool = False) -> TensorSignature:
        shape = (*batch_axis, *tensor.dims) if tensor.dims else ()
        return TensorSignature(tensor.name, type_name(tensor.data_type), shape, optional)

    return Signature(
        tuple(describe(tensor, tensor.optional) for tensor in config.input),
        tuple(describe(tensor) for tensor in config.output),
        config.max_batch_size,
    )


def drop_batch_axis(config: ModelConfig) -> None:
    """Turns batching off in a config, and moves the batch axis into the dims, so that clients see the same shapes."""
    config.max_batch_size = 0
    if config.HasField("dynamic_batching"):
        config.ClearField("dynamic_batching")
    for tensor in (*config.input, *config.output):
        tensor.dims.insert(0, -1)
        if tensor.HasField("reshape"):
            tensor.reshape.shape.insert(0, -1)


def breaking_change(old: Signature, new: Signature, *, outputs_may_widen: bool = False) -> str | None:
    """Says why requests that fit `old` would fail under `new`, or get another type or shape. Returns None if none
    would.

    Whole shapes are compared, so turning batching on or off breaks nothing by itself. Lowering an existing limit on
    the batch does.
    """
    if not (old.is_known and new.is_known):
        return None
    return "; ".join(_breaks(old, new, outputs_may_widen)) or None


def _breaks(old: Signature, new: Signature, outputs_may_widen: bool) -> Iterator[str]:
    widened = outputs_may_widen or any(
        before.name == after.name and before.shape != after.shape and _covers(after.shape, before.shape)
        for before in old.inputs
        for after in new.inputs
    )
    for role, olds, news in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        by_name = {tensor.name: tensor for tensor in news}
        # An output's axis may become variable along with an input's: old requests get the old shape.
        may_widen = role == "input" or widened
        for before in olds:
            after = by_name.get(before.name)
            subject = f"{role} {before.name!r}"
            if after is None:
                yield f"{subject} is removed or renamed"
            elif after.data_type != before.data_type:
                yield f"{subject} changes from {before.data_type} to {after.data_type}"
            elif after.shape != before.shape and not (may_widen and _covers(after.shape, before.shape)):
                yield f"{subject} changes shape from {list(before.shape)} to {list(after.shape)}"
    required = {tensor.name for tensor in old.inputs if not tensor.optional}
    for tensor in new.inputs:
        if not tensor.optional and tensor.name not in required:
            yield f"input {tensor.name!r} is newly required"
    if 0 < new.max_batch_size < old.max_batch_size:
        yield f"the largest batch falls from {old.max_batch_size} to {new.max_batch_size}"
    elif new.max_batch_size and (rows := max(tensor.shape[0] for tensor in old.inputs)) > new.max_batch_size:
        yield f"requests have {rows} rows, but the largest batch becomes {new.max_batch_size}"


def _covers(wide: tuple[int, ...], narrow: tuple[int, ...]) -> bool:
    """Says whether every tensor of the shape `narrow` also has the shape `wide`."""
    return len(wide) == len(narrow) and all(a in (-1, b) for a, b in zip(wide, narrow, strict=True))


def shapes_agree(first: Sequence[int], second: Sequence[int]) -> bool:
    """Says whether some tensor has both shapes, in which -1 is any size."""
    return len(first) == len(second) and all(
        a == b or -1 in (a, b) for a, b in zip(first, second, strict=True)
    )
