"""Converts a model of XGBoost, LightGBM or scikit-learn, and proves it against that library: see tables/."""

import importlib
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import xgboost
from joblib.externals.loky.backend import context as loky

from triton_operator.api.spec import ModelTask
from triton_operator.conversion.export.labels import listed, meaning_of_labels
from triton_operator.conversion.export.tables import estimators, lightgbm_model, xgboost_model
from triton_operator.conversion.export.tables.loading import RETRAIN, Versions, load_model, skops
from triton_operator.conversion.export.tables.program import (
    Column,
    Features,
    Prediction,
    Program,
    unsupported,
)
from triton_operator.conversion.export.tables.proof import Proof
from triton_operator.conversion.export.tables.reference import label_of
from triton_operator.conversion.export.tables.rows import make_rows
from triton_operator.conversion.export.tables.transformers import unknown
from triton_operator.conversion.recipe import Proven, Recipe, cannot_convert
from triton_operator.conversion.runtime.tables.table_model import FEATURES, TableModel
from triton_operator.formats.converted import PROOF, RUNTIME
from triton_operator.formats.table import SETTINGS
from triton_operator.inspection.exchanges import write_exchanges

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")


def warm_up() -> None:
    skops()


def load(recipe: Recipe, root: Path, threads: int) -> "TableOriginal":
    _suit_sandbox(threads)
    versions = Versions()
    model = load_model(recipe, root, versions)
    if not (hasattr(model, "predict") and type(model).__module__.partition(".")[0] in _LIBRARIES):
        raise cannot_convert(
            f"The file holds a {type(model).__name__}, which is no estimator of scikit-learn, XGBoost or LightGBM. "
            "Save the fitted estimator or Pipeline alone, or add a model.py for the Python backend. "
            "A torch module is saved with torch.export.save."
        )
    with versions.blamed("cannot be read", "Save it after fitting it"):
        program, prediction = _read(model, _program_for(model, recipe), versions)
    _require_usable_columns(program)
    original = TableOriginal(model, program, prediction, versions)
    if recipe.task not in (ModelTask.TENSORS, original.task):
        raise cannot_convert(
            f"spec.task is {recipe.task}, but the model is for {original.task}. Remove spec.task."
        )
    return original


def _read(model: Any, program: Program, versions: Versions) -> tuple[Program, Prediction]:
    """Adds the model's steps. Starts again if a step shows something about a column that earlier steps depend on."""
    program.saved_by = versions
    prediction = estimators.predict(program, model, program.inputs())
    if program.is_outdated:
        return _read(model, Program(program.columns, program.named), versions)
    return program, prediction


def _suit_sandbox(threads: int) -> None:
    """Keeps a model's n_jobs from doing what the sandbox forbids: starting processes, and reading the cgroup."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    joblib.parallel_config("sequential")
    loky._cpu_count_cgroup = lambda cores: threads


@dataclass(frozen=True)
class TableOriginal:
    """A tabular model as its library loaded it, with the program that was read from it."""

    model: Any
    program: Program
    prediction: Prediction
    versions: Versions

    @property
    def task(self) -> ModelTask:
        return ModelTask.TABULAR_CLASSIFICATION if self.labels else ModelTask.TABULAR_REGRESSION

    @property
    def labels(self) -> list[str]:
        return [] if self.prediction.classes is None else list(map(label_of, self.prediction.classes))

    @cached_property
    def _outputs(self) -> dict[str, Features]:
        """Adds the last steps, and gives the features of each output."""
        program, values = self.program, self.prediction.values
        program.reject("is not a number, so the model has no answer", "ufunc", values, name="isnan")
        if not self.labels:
            return {"value": values}
        return {"label": estimators.chosen_class(program, self.prediction), "scores": values}

    def convert(self, out: Path) -> Proven:
        self.program.save(out, self._outputs, self.labels)
        (out / SETTINGS).write_text(json.dumps(self._settings()), encoding="utf-8")
        steps = TableModel(out)
        proof = self._proof(steps, steps)
        write_exchanges(out / PROOF, proof.exchanges())
        return self._proven(proof)

    def prove(self, folder: Path) -> Proven:
        """Proves a published version with its own copy of the runtime. The rows are made from a new conversion."""
        sys.path.insert(0, str(folder))
        served = importlib.import_module(f"{RUNTIME}.table_model").TableModel(folder)
        with tempfile.TemporaryDirectory() as scratch:
            self.program.save(Path(scratch), self._outputs, self.labels)
            return self._proven(self._proof(TableModel(Path(scratch)), served))

    def _proof(self, steps: TableModel, served: TableModel) -> Proof:
        with np.errstate(all="ignore"):
            rows = make_rows(self.program, steps)
            with self.versions.blamed("fails in its own library", RETRAIN):
                return Proof(self.model, self.program, rows, served, bool(self.labels))

    def _settings(self) -> dict[str, Any]:
        """Describes the tensors. A column that no step reads is optional, or left out if its type is unknown."""
        columns, size = self.program.columns, len(self.prediction.values)
        inputs = [
            {"name": each.name, "data_type": each.data_type, "size": 1, "optional": not each.is_used}
            for each in columns
            if each.is_used or each.stated
        ]
        label = {"name": "label", "data_type": "BYTES", "size": 1}
        return {
            "inputs": inputs
            if self.program.named
            else [{"name": FEATURES, "data_type": "FP64", "size": len(columns)}],
            "outputs": [label, {"name": "scores", "data_type": "FP32", "size": size}]
            if self.labels
            else [{"name": "value", "data_type": "FP64", "size": size}],
            "labels": self.labels,
        }

    def _proven(self, proof: Proof) -> Proven:
        notes, meaning = [proof.describe()], {}
        if self.labels:
            scores = (
                "probabilities" if self.prediction.are_probabilities else "the decision function's values"
            )
            notes.append(f"The scores are {scores}, in the order {listed(self.labels)}.")
            meaning = meaning_of_labels(self.labels) | {"the scores": scores}
        notes += [f"It was saved by {library} {version}." for library, version in self.versions.items()]
        if self.program.named and (
            unused := [each.name for each in self.program.columns if not each.is_used]
        ):
            notes.append(f"The model drops these columns, so requests leave them out: {listed(unused)}.")
        return Proven(
            proof.difference, (*notes, *dict.fromkeys(self.program.notes)), meaning=meaning, task=self.task
        )


def _program_for(model: Any, recipe: Recipe) -> Program:
    """Takes the columns from the model. The MLflow signature adds their types, and names that the model lacks."""
    names, count = _columns_of(model)
    stated = list(recipe.examples)
    if stated and not all(each.name for each in stated):
        kinds = {each.data_type for each in stated}
        columns = [
            Column(name, at, "FP32" if kinds == {"FP32"} else None)
            for at, name in enumerate(names or _numbered(count))
        ]
        return Program(columns, bool(names))
    if names is None and len(stated) == count:
        names = [each.name for each in stated]
    # LightGBM writes a space in a name as an underscore.
    by_name = {each.name.replace(" ", "_"): each for each in stated} | {each.name: each for each in stated}
    columns = [
        Column(by_name[name].name, index, by_name[name].data_type) if name in by_name else Column(name, index)
        for index, name in enumerate(names or _numbered(count))
    ]
    return Program(columns, bool(names))


def _numbered(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _columns_of(model: Any) -> tuple[list[str] | None, int]:
    """Gives the names of the columns that a model was trained on, if they had any, and their number."""
    if isinstance(model, xgboost.Booster | xgboost.XGBModel):
        booster = xgboost_model.booster_of(model)
        return booster.feature_names, booster.num_features()
    if isinstance(model, lightgbm_model.Booster | lightgbm_model.Estimator):
        return lightgbm_model.column_names(model), lightgbm_model.booster_of(model).num_feature()
    if steps := getattr(model, "steps", None):
        first = next(step for _, step in steps if step not in (None, "passthrough"))
        if (
            not hasattr(first, "n_features_in_")
            and type(first).__module__.partition(".")[0] not in _LIBRARIES
        ):
            raise unknown(first)
        return _columns_of(first)
    # An ensemble reports the names of one member, and those of LightGBM have lost their spaces.
    members = getattr(model, "named_estimators_", {}).values()
    others = [each for each in members if not isinstance(each, lightgbm_model.Estimator | str)]
    names = getattr(others[0] if others else model, "feature_names_in_", None)
    if names is not None and list(names) != [f"Column_{index}" for index in range(len(names))]:
        return list(map(str, names)), len(names)
    return None, model.n_features_in_


def _require_usable_columns(program: Program) -> None:
    for column in program.columns:
        if column.data_type == "BYTES" and not program.named:
            raise unsupported("a column of texts that has no name", "Fit it on a DataFrame")
        if column.data_type == "BYTES" and column.is_computed_with:
            raise unsupported(
                f"the column {column.name!r}, which is no number and has no encoder",
                "Encode it, or make it a number",
            )
