"""Answers requests of named columns by running a tabular model's steps.

All values are FP64 numbers in one array of [slots, rows]. The first slots hold the columns, in which a text is
replaced by its code and a gap by NaN. Each step reads some slots and fills the next free ones. A check is a step
that fills none, and instead rejects the rows that the model's library would reject.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .operations import OPERATIONS
from .trees import Trees

STEPS, ARRAYS = "steps.json", "arrays.npz"
FEATURES = "features"
"""The one input of a model whose columns have no names."""
TEXT_UNIT = 2.0**200
"""The codes of texts are multiples of this, and so are no number that a table holds. Its negative is any other text."""
_CELLS_AT_ONCE = 2**16
_FEWEST_ROWS = 16

Columns = Mapping[str, Any]


@dataclass(frozen=True)
class TableStep:
    """One operation of a model, with the features that it reads and writes."""

    function: Any
    reads: Any
    writes: slice
    in_fp32: bool
    """The library computes this step in FP32."""
    complaint: str
    """For a check, what is wrong with a value for which the function is true."""
    columns: Sequence[int | None]
    """For a check, the column that each of its slots comes from."""

    def __call__(self, values: Any) -> Any:
        x = values.take(self.reads, axis=0)
        return self.function(x.astype(np.float32)).astype(np.float32) if self.in_fp32 else self.function(x)


class TableModel:
    """Runs the steps that a conversion saved in a folder."""

    def __init__(self, folder: Path) -> None:
        with np.load(folder / ARRAYS) as arrays:
            program = json.loads(
                (folder / STEPS).read_bytes(),
                object_hook=lambda each: arrays[each["array"]] if "array" in each else each,
            )
        self.steps = [_step(**each) for each in program["steps"]]
        self.slots: int = program["slots"]
        self._names, self._named, self._outputs = program["columns"], program["named"], program["outputs"]
        self._unused = set(program["unused"])
        self._codes = {
            name: {b"": np.nan} | {text.encode(): code for text, code in codes}
            for name, codes in program["codes"]
        }
        self._labels = np.array([label.encode() for label in program["labels"]], object)
        ensembles = [step.function for step in self.steps if isinstance(step.function, Trees)]
        cells = max([self.slots, *(each.roots.size * each.values.shape[1] for each in ensembles)])
        self._rows_at_once = max(_FEWEST_ROWS, _CELLS_AT_ONCE // cells)

    def answer(self, requests: Sequence[Columns]) -> list[dict[str, Any] | ValueError]:
        """Answers the requests together. A request with a rejected row gets an error, and the others their answers."""
        outputs, rejected = self.run(self.encode(requests))
        answers: list[dict[str, Any] | ValueError] = []
        end = 0
        for request in requests:
            start, end = end, end + len(next(iter(request.values())))
            if row := [row for row in range(start, end) if row in rejected][:1] if rejected else None:
                answers.append(self._error(request, row[0] - start, *rejected[row[0]]))
            else:
                answers.append({name: output[start:end] for name, output in outputs.items()})
        return answers

    def encode(self, requests: Sequence[Columns]) -> Any:
        """Gives the requests' rows as numbers, in an array of [columns, rows]."""
        if not self._named:
            return np.concatenate([request[FEATURES] for request in requests]).T
        columns = np.zeros((len(self._names), sum(len(next(iter(each.values()))) for each in requests)))
        for column, name in zip(columns, self._names, strict=True):
            if name not in self._unused:
                given = np.concatenate([request[name] for request in requests]).ravel()
                codes = self._codes.get(name)
                column[:] = given if codes is None else [codes.get(text, -TEXT_UNIT) for text in given]
        return columns

    def run(self, columns: Any) -> tuple[dict[str, Any], dict[int, tuple[int | None, str]]]:
        """Gives the outputs for encoded rows and, for each rejected row, the column at fault and the complaint."""
        parts: dict[str, list[Any]] = {name: [] for name in self._outputs}
        rejected: dict[int, tuple[int | None, str]] = {}
        for start, part in self.in_parts(columns):
            values, failed = self.compute(part, self.steps)
            for step, faults in failed:
                for row in np.flatnonzero(faults.any(axis=0)).tolist():
                    rejected.setdefault(start + row, (step.columns[faults[:, row].argmax()], step.complaint))
            for name, slots in self._outputs.items():
                parts[name].append(values.take(slots, axis=0).T)
        outputs = {name: np.ascontiguousarray(np.concatenate(each)) for name, each in parts.items()}
        if "label" in outputs:
            outputs["label"] = self._labels.take(outputs["label"].astype(np.intp))
            with np.errstate(over="ignore"):
                outputs["scores"] = outputs["scores"].astype(np.float32)
        return outputs, rejected

    def in_parts(self, columns: Any) -> Iterator[tuple[int, Any]]:
        """Yields a few rows at a time, with the number of the first, so that a large request needs little memory."""
        for start in range(0, columns.shape[1], self._rows_at_once):
            yield start, columns[:, start : start + self._rows_at_once]

    def compute(self, columns: Any, steps: Iterable[TableStep]) -> tuple[Any, list[tuple[TableStep, Any]]]:
        """Runs steps. Gives all slots, and each check that failed with the values that it failed for."""
        values, failed = np.zeros((self.slots, columns.shape[1])), []
        values[: len(columns)] = columns
        with np.errstate(all="ignore"):
            for step in steps:
                result = step(values)
                if not step.complaint:
                    values[step.writes] = result
                elif result.any():
                    failed.append((step, result))
        return values, failed

    def _error(self, request: Columns, row: int, column: int | None, complaint: str) -> ValueError:
        if column is None:
            return ValueError(f"row {row}: a value that is computed from the row {complaint}")
        name = self._names[column]
        value = request[name][row, 0] if self._named else request[FEATURES][row, column]
        shown = repr(value[:100].decode(errors="replace")) if isinstance(value, bytes) else value
        return ValueError(f"row {row}: the value {shown} of column {name!r} {complaint}")


def _step(operation: str, arguments: dict[str, Any], reads: Any, writes: list[int], **rest: Any) -> TableStep:
    function = Trees(**arguments) if operation == "trees" else partial(OPERATIONS[operation], **arguments)
    return TableStep(function, reads, slice(*writes), **rest)
