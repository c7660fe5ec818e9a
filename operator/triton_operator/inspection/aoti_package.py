"""Reads what an AOTInductor package was compiled for, from the checks in its C++ source. Nothing is loaded.

The compiled model makes those checks only when it is debugged. Otherwise it answers any input, rightly or not.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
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
_RENAMED = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}


@dataclass(frozen=True)
class Axis:
    least: int = 1
    most: int | None = None

    @property
    def is_free(self) -> bool:
        return self == Axis()

    def takes(self, size: int) -> bool:
        return self.least <= size <= (self.most or size)

    def __str__(self) -> str:
        if self.least == self.most:
            return str(self.least)
        return f"{self.least} to {self.most}" if self.most else f"{self.least} or more"


@dataclass(frozen=True)
class Input:
    data_type: str
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Package:
    inputs: tuple[Input, ...] = ()
    """Empty if the package does not tell."""
    argument_names: tuple[str, ...] = ()
    """Such as ARGS[0], which Triton takes in place of INPUT__0."""
    device: str = ""


def read_package(path: Path) -> Package:
    try:
        with zipfile.ZipFile(path) as archive:
            source, metadata = (_text(archive, ending) for ending in (".wrapper.cpp", "_metadata.json"))
        spec = _SPEC.search(source)
        positional, keywords = json.loads(spec[1])[1]["children_spec"] if spec else ({}, {})
        names = (*_names("ARGS", positional), *_names("KWARGS", keywords)) if spec else ()
        inputs = tuple(map(_input, _CHECK.findall(source)))
        return Package(inputs, names, str(json.loads(metadata)["AOTI_DEVICE_KEY"]))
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
        Axis(least if (least := bounds.get((axis, "<"), 1)) > 2 else 1, bounds.get((axis, ">")))
        for axis in range(rank)
    ]
    for size, axis in _FIXED.findall(check):
        axes[int(axis)] = Axis(int(size), int(size))
    kind = _TYPE.findall(check)[0]
    return Input(_RENAMED.get(kind, kind.upper()), tuple(axes))


def _names(prefix: str, spec: Any) -> Iterator[str]:
    if spec["type"] is None:
        yield prefix
    keys = json.loads(spec["context"]) if spec["type"] == "builtins.dict" else None
    for index, child in enumerate(spec["children_spec"]):
        yield from _names(f"{prefix}[{keys[index] if keys else index}]", child)
