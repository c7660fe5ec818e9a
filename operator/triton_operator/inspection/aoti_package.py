"""Reads what an AOTInductor package was compiled for, from the checks in its C++ source. Nothing is loaded.

The compiled model makes those checks only when it is debugged. Otherwise it answers any input, rightly or not.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_operator.limits import MIB

_MAX_SOURCE_BYTES = 32 * MIB
_MAX_AXES = 64
_CHECK = re.compile(r"static void check_input_\d+\(.*?\n}", re.DOTALL)
_TYPE = re.compile(r"_expected_dtype = aoti_torch_dtype_(\w+)\(")
_FIXED = re.compile(r"if \((\d{1,18}) != \w+_size\[(\d{1,2})\]\)")
_BOUND = re.compile(r"if \(\w+_size\[(\d{1,2})\] ([<>]) (\d{1,18})\)")
_AXIS = re.compile(r"_(?:size|stride)\[(\d{1,2})\]")
_SPEC = re.compile(r'in_spec_ = R"\((.*)\)";')
_ARGUMENT = re.compile(r"auto (\w+) = std::move\(inputs\[(\d{1,4})\]\);")
_SYMBOL = re.compile(r"int64_t (s\d+) = (\w+)_size\[(\d{1,2})\];")
_SIZES = re.compile(r"assert_size_stride\((\w+), \{([^}]*)\}")
_FORMULA = re.compile(r"(?:\(?(-?\d{1,9})L*\)? \+ )?(?:(\d{1,9})L*\*)?(s\d+)")
_RENAMED = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}


@dataclass(frozen=True)
class AxisRange:
    """The range of sizes that one axis of an input was exported for."""

    least: int = 1
    most: int | None = None

    @property
    def is_free(self) -> bool:
        return self == AxisRange()

    def takes(self, size: int) -> bool:
        return self.least <= size <= (self.most or size)

    def __str__(self) -> str:
        if self.least == self.most:
            return str(self.least)
        return f"{self.least} to {self.most}" if self.most else f"{self.least} or more"


@dataclass(frozen=True)
class Input:
    """The type and the sizes that a package accepts for one input."""

    data_type: str
    axes: tuple[AxisRange, ...]


@dataclass(frozen=True)
class SharedAxis:
    """An axis whose size is `factor` times a number, plus `offset`, where other axes follow the same number."""

    input: int
    axis: int
    factor: int = 1
    offset: int = 0

    def size(self, number: int) -> int:
        return self.factor * number + self.offset

    def number(self, size: int) -> float:
        return (size - self.offset) / self.factor


def is_batch(group: Sequence[SharedAxis]) -> bool:
    """Says whether a group of input axes whose sizes depend on each other can be Triton's batch axis.

    It can if each is the first axis of its input and all have the same size, which Triton checks for a batch.
    """
    return all((each.axis, each.factor, each.offset) == (0, 1, 0) for each in group)


@dataclass(frozen=True)
class Package:
    """What a package says of the model in it."""

    inputs: tuple[Input, ...] = ()
    """Empty if the package does not tell."""
    argument_names: tuple[str, ...] = ()
    """Such as ARGS[0], which Triton takes in place of INPUT__0."""
    device: str = ""
    shared: tuple[tuple[SharedAxis, ...], ...] = ()
    """Groups of axes that must agree. The model reads the size of one axis in each, and assumes the others'."""


def read_package(path: Path) -> Package:
    try:
        with zipfile.ZipFile(path) as archive:
            source, metadata = (_text(archive, ending) for ending in (".wrapper.cpp", "_metadata.json"))
        spec = _SPEC.search(source)
        positional, keywords = json.loads(spec[1])[1]["children_spec"] if spec else ({}, {})
        names = (*_names("ARGS", positional), *_names("KWARGS", keywords)) if spec else ()
        inputs = tuple(map(_input, _CHECK.findall(source)))
        return Package(
            inputs, names, str(json.loads(metadata)["AOTI_DEVICE_KEY"]), _shared_axes(source, inputs)
        )
    except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError, RuntimeError):
        return Package()


def _text(archive: zipfile.ZipFile, ending: str) -> str:
    entries = [each for each in archive.infolist() if each.filename.endswith(ending)]
    with archive.open(entries[0]) as file:
        return file.read(_MAX_SOURCE_BYTES).decode(errors="replace")


def _input(check: str) -> Input:
    rank = min(max(map(int, _AXIS.findall(check)), default=-1) + 1, _MAX_AXES)
    bounds = {(int(axis), sign): int(size) for axis, sign, size in _BOUND.findall(check)}
    # An export treats 0 and 1 apart, and so records any variable axis as at least 2.
    axes = [
        AxisRange(least if (least := bounds.get((axis, "<"), 1)) > 2 else 1, bounds.get((axis, ">")))
        for axis in range(rank)
    ]
    for size, axis in _FIXED.findall(check):
        axes[int(axis)] = AxisRange(int(size), int(size))
    kind = _TYPE.findall(check)[0]
    return Input(_RENAMED.get(kind, kind.upper()), tuple(axes))


def _shared_axes(source: str, inputs: Sequence[Input]) -> tuple[tuple[SharedAxis, ...], ...]:
    """Finds the variable axes whose size the model does not read, and groups each with the axis that it follows."""
    source = source[source.rfind("::run_impl(") :]
    places = {name: int(index) for name, index in _ARGUMENT.findall(source)}
    groups = {
        symbol: [SharedAxis(places[name], int(axis))]
        for symbol, name, axis in _SYMBOL.findall(source)
        if name in places
    }
    read = {(group[0].input, group[0].axis): symbol for symbol, group in groups.items()}
    formulas = {places[name]: sizes.split(", ") for name, sizes in _SIZES.findall(source) if name in places}
    guessed = []
    for index, each in enumerate(inputs):
        for axis, bounds in enumerate(each.axes):
            if bounds.least == bounds.most or (index, axis) in read:
                continue
            formula = _FORMULA.fullmatch(formulas[index][axis]) if index in formulas else None
            if formula and formula[3] in groups:
                groups[formula[3]].append(SharedAxis(index, axis, int(formula[2] or 1), int(formula[1] or 0)))
            else:  # the source does not say which axis this one follows, so it is tied to all that look alike
                alike = (
                    at for at in read if inputs[at[0]].axes[at[1]] == bounds and bool(at[1]) == bool(axis)
                )
                guessed.append((SharedAxis(index, axis), *(SharedAxis(*at) for at in alike)))
    return (*(tuple(group) for group in groups.values() if len(group) > 1), *guessed)


def _names(prefix: str, spec: Any) -> Iterator[str]:
    if spec["type"] is None:
        yield prefix
    keys = json.loads(spec["context"]) if spec["type"] == "builtins.dict" else None
    for index, child in enumerate(spec["children_spec"]):
        yield from _names(f"{prefix}[{keys[index] if keys else index}]", child)
