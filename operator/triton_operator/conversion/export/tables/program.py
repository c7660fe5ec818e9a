"""Collects the steps of a tabular model, and what each step shows about the model's columns."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from triton_operator.api.tensors import DataType
from triton_operator.conversion.recipe import cannot_convert
from triton_operator.conversion.runtime.tables.table_model import ARRAYS, STEPS, TEXT_UNIT
from triton_operator.errors import StallingError

OWN_CODE = "serve the model with a model.py for the Python backend"
UNSEEN_COMPLAINT = "is no category that the model was trained on"
_EXACT_BELOW = 2**53


@dataclass(eq=False)
class Column:
    """One column of the model's input. The steps that read it fill in what they know of it."""

    name: str
    index: int
    stated: DataType | None = None
    """The type in the MLflow signature, or the one that the fitted model shows."""
    is_used: bool = False
    is_computed_with: bool = False
    categories: dict[Any, None] = field(default_factory=dict)
    """The values that encoders know, in order."""
    codes: dict[str, float] = field(default_factory=dict)
    pandas_categories: list[Any] | None = None
    """The library needs the column as a pandas Categorical, and was trained with these categories."""
    gap: float | None = np.nan
    """What stood for a gap in the training data."""
    expects_gaps: bool = False
    """An imputer reads the column, or an encoder was trained on its gaps."""
    landmarks: list[float] = field(default_factory=list)
    """Numbers that matter to some step, around which the proof makes its rows."""

    @property
    def data_type(self) -> DataType:
        """The type that clients send."""
        if self.stated == "BYTES" or any(isinstance(each, str) for each in self.categories):
            return "BYTES"
        all_truths = self.categories and all(isinstance(each, bool) for each in self.categories)
        return "BOOL" if self.stated == "BOOL" or (all_truths and not self.expects_gaps) else "FP64"

    def code_of(self, value: Any) -> float:
        """Gives the number that stands for a value of this column in the steps."""
        if isinstance(value, str):
            return self.codes.setdefault(str(value), TEXT_UNIT * (len(self.codes) + 1))
        return np.nan if is_gap(value) else float(value)


@dataclass(frozen=True)
class Feature:
    """One number for each row: a column, or something that steps computed."""

    slot: int
    column: Column | None = None
    """The column that it comes from, or the first of several."""
    is_raw: bool = False
    """It holds the column's own values, which may be texts. Its gaps may have been filled."""
    is_fp32: bool = False
    is_sparse: bool = False
    """The library holds it in a sparse matrix."""


Features = list[Feature]


@dataclass(frozen=True)
class Scaling:
    """What a StandardScaler reads and gives, and its mean and scale for each feature: see precision.py."""

    read: Features
    scaled: Features
    means: Any
    scales: Any


@dataclass(frozen=True)
class Prediction:
    """What an estimator computes."""

    values: Features
    """A regressor's values, or a classifier's score for each class."""
    classes: Sequence[Any] | None = None
    decision: Features | None = None
    """What the classifier's decision_function gives, if it has one."""
    choice: Features | None = None
    """The index of the predicted class, if that need not be the class with the highest score."""
    are_probabilities: bool = True


class Program:
    """The steps of a model, in the order in which they run: see runtime/tables/table_model.py."""

    def __init__(self, columns: Sequence[Column], named: bool) -> None:
        self.columns, self.named = columns, named
        self.saved_by: dict[str, str] = {}
        """The version that saved the model, for each library of which another version is installed."""
        self.notes: list[str] = []
        self.tree_inputs: dict[int, Features] = {}
        """The features that each ensemble of trees reads, by the index of its step."""
        self.scalings: list[Scaling] = []
        self.is_outdated = False
        """A column turned out to be FP32, or to have None for a gap, after steps were added that may depend on it."""
        self._steps: list[dict[str, Any]] = []
        self._slots = len(columns)

    def inputs(self) -> Features:
        """Gives the columns as features. MLflow hands a model the columns of the type float in FP32."""
        features = [Feature(each.index, each, True, each.stated == "BOOL") for each in self.columns]
        if narrow := [each for each in features if each.column and each.column.stated == "FP32"]:
            for rounded in self._append("identity", narrow, None, {}, in_fp32=True):
                assert rounded.column
                features[rounded.column.index] = replace(rounded, is_raw=True)
        return features

    def note_fp32(self, x: Features) -> None:
        """Records that a step was fitted on these features in FP32. All columns of an array have one type."""
        columns = [each.column for each in x if each.is_raw and each.column]
        for column in self.columns if columns and not self.named else columns:
            if column.stated is None:
                column.stated, self.is_outdated = "FP32", True

    def note_none_as_gap(self, column: Column) -> None:
        if column.gap is not None:
            column.gap, self.is_outdated = None, True

    def add(
        self, operation: str, x: Features, width: int | None = None, *, fp32: bool = False, **arguments: Any
    ) -> Features:
        """Adds a step that computes with numbers. Without a `width`, it gives one feature for each that it reads."""
        for feature in x:
            if feature.is_raw and feature.column:
                feature.column.is_computed_with = True
        return self.add_for_any(operation, x, width, fp32=fp32, **arguments)

    def add_for_any(
        self, operation: str, x: Features, width: int | None = None, *, fp32: bool = False, **arguments: Any
    ) -> Features:
        """Adds a step that only compares values, and so may read texts."""
        for feature in x:
            if feature.column:
                feature.column.is_used = True
        if operation == "trees":
            self.tree_inputs[len(self._steps)] = x
        return self._append(operation, x, width, arguments, in_fp32=fp32)

    def apply(self, name: str, x: Features, operand: Any = None, *, fp32: bool = False) -> Features:
        """Adds one of numpy's functions. An operand is one number, or one for each feature."""
        operand = None if operand is None else np.reshape(operand, (-1, 1))
        return self.add("ufunc", x, fp32=fp32, name=name, operand=operand)

    def linear(self, x: Features, weights: Any, bias: Any = 0.0, *, fp32: bool = False) -> Features:
        weights = np.atleast_2d(np.asarray(weights, np.float32 if fp32 else np.float64))
        return self.add("linear", x, len(weights), fp32=fp32, weights=weights, bias=np.reshape(bias, (-1, 1)))

    def both_classes(self, second: Features) -> Features:
        """Gives the probabilities of two classes from that of the second."""
        return self.linear(second, [[-1], [1]], [1.0, 0.0])

    def reject(self, complaint: str, operation: str, x: Features, **arguments: Any) -> None:
        """Adds a check, which rejects each row for which an operation gives a true value."""
        self._append(operation, x, 0, arguments, complaint=complaint)

    def require_finite(self, x: Features, *, allow_gaps: bool = False) -> None:
        self.reject("is too large for the model", "ufunc", x, name="isinf")
        if not allow_gaps:
            self.reject("is or leads to a gap, which the model does not take", "ufunc", x, name="isnan")

    def look_up(self, feature: Feature, categories: Sequence[Any]) -> tuple[Features, list[int]]:
        """Adds a step that finds a value's position among the sorted categories: see `position` in the runtime.

        Also gives the index in `categories` for each position.
        """
        categories = [plain(each) for each in categories]
        if odd := [each for each in categories if not isinstance(each, str | int | float)]:
            raise unsupported(f"a category of the type {type(odd[0]).__name__}", "Use texts or numbers")
        if large := [each for each in categories if isinstance(each, int) and abs(each) >= _EXACT_BELOW]:
            raise unsupported(
                f"the category {large[0]}, a number that FP64 cannot tell from its neighbours",
                "Train it with that column as texts",
            )
        if feature.is_raw and feature.column:
            feature.column.categories |= dict.fromkeys(categories)
        keys = np.array(
            [feature.column.code_of(each) if feature.column else each for each in categories], float
        )
        order = keys.argsort()
        return self.add_for_any("position", [feature], keys=keys[order]), order.tolist()

    def category_codes(self, feature: Feature, categories: Sequence[Any], *, strict: bool) -> Feature:
        """Adds steps that give the codes of a pandas Categorical. An unseen category is rejected if `strict`."""
        found, order = self.look_up(feature, categories)
        if feature.is_raw and feature.column:
            feature.column.pandas_categories = list(categories)
        if strict:
            self.reject_unseen(found, len(order))
        return self.add("take", found, table=np.array([*order, np.nan, np.nan])[:, None])[0]

    def reject_unseen(self, found: Features, count: int) -> None:
        self.reject(UNSEEN_COMPLAINT, "equals", found, value=count + 1)

    def save(self, folder: Path, outputs: dict[str, Features], labels: Sequence[str]) -> None:
        arrays: dict[str, Any] = {}

        def stored(array: Any) -> dict[str, str]:
            arrays[name := f"a{len(arrays)}"] = array
            return {"array": name}

        program = {
            "columns": [each.name for each in self.columns],
            "named": self.named,
            "unused": [each.name for each in self.columns if not each.is_used],
            "codes": [
                (each.name, list(each.codes.items())) for each in self.columns if each.data_type == "BYTES"
            ],
            "slots": self._slots,
            "steps": self._steps,
            "outputs": {name: _slots_of(features) for name, features in outputs.items()},
            "labels": labels,
        }
        (folder / STEPS).write_text(json.dumps(program, default=stored), encoding="utf-8")
        np.savez_compressed(folder / ARRAYS, allow_pickle=False, **arrays)

    def _append(
        self,
        operation: str,
        x: Features,
        width: int | None,
        arguments: dict[str, Any],
        *,
        in_fp32: bool = False,
        complaint: str = "",
    ) -> Features:
        start = self._slots
        self._slots += len(x) if width is None else width
        self._steps.append(
            {
                "operation": operation,
                "arguments": arguments,
                "reads": _slots_of(x),
                "writes": [start, self._slots],
                "in_fp32": in_fp32,
                "complaint": complaint,
                "columns": [each.column and each.column.index for each in x] if complaint else [],
            }
        )
        sources = x if width is None else [x[0] if len(x) == 1 else Feature(0)] * width
        return [
            Feature(start + index, each.column, False, in_fp32, each.is_sparse)
            for index, each in enumerate(sources)
        ]


def _slots_of(features: Features) -> Any:
    return np.array([each.slot for each in features], np.int64)


def all_fp32(x: Features) -> bool:
    """Says whether numpy makes an FP32 matrix of these features. Truth values are FP32 only beside such numbers."""
    only_truths = all(each.is_raw and each.column and each.column.stated == "BOOL" for each in x)
    return all(each.is_fp32 for each in x) and not only_truths


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value


def is_gap(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value


def minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def unsupported(what: str, advice: str = "Train the model without it") -> StallingError:
    return cannot_convert(f"The model has {what}, which is not converted. {advice}, or {OWN_CODE}.")
