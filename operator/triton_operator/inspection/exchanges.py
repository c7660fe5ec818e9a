"""Requests that the operator ran a model on, with the answers, as plain data. The trial repeats them on Triton."""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from triton_operator.api.rounding import coarse_allowances, largest_of
from triton_operator.api.tensors import ENTITIES, Tensor, same_entities
from triton_operator.inspection.failures import SKIP_RUN, failed
from triton_operator.limits import MIB

MAX_TENSOR_BYTES = 32 * MIB
"""The most bytes of tensors that are recorded for one model, requests and answers together."""
FP32_ANSWERS = "fp32-answers.json"
"""Beside a model.onnx that was converted to FP16: some requests, with the answers that it gave in FP32."""

_CODES = {
    "BOOL": "?", "UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q",
    "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FP16": "e", "FP32": "f", "FP64": "d",
}  # fmt: skip
_NOISE = 1e-5
# Rounding turns a near tie into another label.
_FLIPPED_LABELS = 0.02


@dataclass(frozen=True)
class Packed:
    """A tensor as Triton's binary protocol carries it. Triton's JSON would not do: it has no FP16, BF16 or NaN."""

    name: str
    data_type: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, name: str, data_type: str, shape: Sequence[int], values: Sequence[Any]) -> Self:
        if data_type in ("STRING", "BYTES"):
            texts = (text.encode(errors="surrogateescape") for text in values)  # which may be a JPEG
            return cls(name, "BYTES", tuple(shape), b"".join(struct.pack("<I", len(t)) + t for t in texts))
        if data_type == "BF16":
            data = b"".join(struct.pack("<f", value)[2:] for value in values)
        else:
            numbers = map(int, values) if "INT" in data_type else values
            data = struct.pack(f"<{len(values)}{_CODES[data_type]}", *numbers)
        return cls(name, data_type, tuple(shape), data)

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> Self:
        return cls.of(tensor.name, tensor.data_type, tensor.shape, tensor.data or [])

    @property
    def is_float(self) -> bool:
        return self.data_type.startswith(("FP", "BF"))

    @property
    def is_finite(self) -> bool:
        return not self.is_float or all(map(math.isfinite, self.values()))

    def values(self) -> Iterator[Any]:
        if self.data_type == "BYTES":
            return _texts(self.data)
        if self.data_type == "BF16":
            return (struct.unpack("<f", b"\0\0" + half)[0] for (half,) in struct.iter_unpack("2s", self.data))
        return (value for (value,) in struct.iter_unpack(f"<{_CODES[self.data_type]}", self.data))


def _texts(data: bytes) -> Iterator[str]:
    offset = 0
    while offset < len(data):
        (length,) = struct.unpack_from("<I", data, offset)
        offset += 4 + length
        yield data[offset - length : offset].decode(errors="surrogateescape")


@dataclass(frozen=True)
class Exchange:
    """One request, and the answer that the model gave to it in the operator."""

    inputs: tuple[Packed, ...]
    outputs: tuple[Packed, ...] = ()
    """The expected answer. Empty if another machine may rightly answer differently, so that any answer passes."""
    tolerance: float = 0
    """How far a number may differ, as a fraction of the output's largest value below 10,000."""

    def describe(self) -> str:
        return ", ".join(f"{each.name} {each.data_type} {list(each.shape)}" for each in self.inputs)

    def difference(self, answer: dict[str, Packed], *, coarse: bool = False) -> str | None:
        """Says how Triton's answer differs from the operator's, or returns None. Outputs that Triton omits are
        skipped. `coarse` is for an answer that was computed on a GPU or in FP16.
        """
        for ours in self.outputs:
            if ours.name in answer and (
                difference := _difference(ours, answer[ours.name], self.tolerance, coarse)
            ):
                return f"output {ours.name!r} {difference}"
        return None


def _difference(ours: Packed, theirs: Packed, tolerance: float, coarse: bool) -> str | None:
    count = math.prod(ours.shape)
    if (theirs.data_type, math.prod(theirs.shape)) != (ours.data_type, count):
        return (
            f"is {theirs.data_type} {list(theirs.shape)} there, and {ours.data_type} {list(ours.shape)} here"
        )
    if theirs.data == ours.data:
        return None
    scale = largest_of(ours.values()) if ours.is_float else 0
    wider = coarse_allowances(list(ours.values())) if coarse and ours.is_float else None
    spare = 0 if ours.is_float else int(count * _FLIPPED_LABELS)
    for index, (wanted, got) in enumerate(zip(ours.values(), theirs.values(), strict=False)):
        if ours.is_float and (
            math.isclose(got, wanted, rel_tol=tolerance, abs_tol=tolerance * scale + _NOISE)
            or (wider and abs(got - wanted) <= wider[index] < math.inf)
            or (math.isnan(got) and math.isnan(wanted))
        ):
            continue
        if ours.name == ENTITIES and same_entities(wanted, got, tolerance):
            continue
        spare -= got != wanted
        if spare < 0:
            return f"has {got!r} at index {index} there, and {wanted!r} here"
    return None


@with_config(ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
@dataclass(frozen=True)
class Exchanges:
    """All that was recorded for a model's trial."""

    requests: tuple[Exchange, ...] = ()
    zeros: Exchange | None = None
    """The smallest request, with every value zero, if the model accepts that. The operator's warm-up sends it."""


@cache
def exchanges_adapter() -> TypeAdapter[Exchanges]:
    return TypeAdapter(Exchanges)


def write_exchanges(path: Path, exchanges: Exchanges) -> None:
    path.write_bytes(exchanges_adapter().dump_json(exchanges))


def read_exchanges(path: Path) -> Exchanges:
    """Reads what the sandbox recorded. There is no file for a model that was not run."""
    try:
        return exchanges_adapter().validate_json(path.read_bytes())
    except FileNotFoundError:
        return Exchanges()
    except ValidationError:
        raise failed(f"The process that ran the model recorded no usable requests. {SKIP_RUN}") from None
