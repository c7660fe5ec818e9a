"""Reads an XGBoost model. XGBoost rounds its inputs to FP32, and adds up its trees in FP32."""

import json
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.special
import xgboost

from triton_operator.conversion.export.tables.precision import note_scaled_in_fp32, values_show_fp32
from triton_operator.conversion.export.tables.program import (
    Feature,
    Features,
    Prediction,
    Program,
    minor,
    unsupported,
)
from triton_operator.conversion.export.tables.trees import Tree, add_trees, splits_of
from triton_operator.conversion.recipe import cannot_convert

_LOGISTIC = ("binary:logistic", "reg:logistic")
_LOGARITHMIC = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft")
_CATEGORICAL, _BOOLEAN = "c", "i"
# XGBoost's numbers for the types of categories. It rejects a table whose categories have another type.
_CATEGORY_TYPES = dict(enumerate(("f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 7))


def booster_of(model: Any) -> Any:
    return model if isinstance(model, xgboost.Booster) else model.get_booster()


def read(program: Program, model: Any, x: Features) -> Prediction:
    """Adds the steps of a Booster, or of one of XGBoost's scikit-learn estimators."""
    learner = json.loads(booster_of(model).save_raw("json"))["learner"]
    objective, booster = learner["objective"]["name"], learner["gradient_booster"]
    given, x = x, _as_xgboost_sees(program, model, x, learner)
    base = np.array(json.loads(learner["learner_model_param"]["base_score"]), np.float32)
    if objective in _LOGISTIC:
        base = -np.log(1 / base - 1, dtype=np.float64).astype(np.float32)
    elif objective in _LOGARITHMIC:
        base = np.log(base, dtype=np.float64).astype(np.float32)
    if booster["name"] == "gblinear":
        weights = np.array(booster["model"]["weights"], np.float32).reshape(len(x) + 1, -1)
        program.require_finite(x, allow_gaps=True)
        bias = weights[-1] + base.flat[0]  # the linear booster gives every class the first base
        margins = program.linear(program.add("substitute", x, value=np.nan, by=0), weights[:-1].T, bias)
    else:
        groups = _groups(program, model, booster, base)
        margins = add_trees(program, x, groups, base)
        feature, threshold = splits_of(groups)
        # A Tree's threshold is the last value that goes left, and the training value is the first that goes right.
        first_right = np.nextafter(threshold.astype(np.float32), np.float32(np.inf))
        note_scaled_in_fp32(program, given, feature, first_right, values_show_fp32)
    values = _linked(program, margins, objective)
    if not _classifies(model, objective):
        return Prediction(values)
    if objective.startswith("multi:"):
        return Prediction(values, range(len(values)))
    if len(values) > 1:
        raise unsupported("several labels for each row", "Train one model for each label")
    return Prediction(program.both_classes(values), range(2))


def ask_booster(booster: Any, table: Any) -> Any:
    """Gives a Booster's predictions. For the objective that predicts only a class, gives XGBClassifier's scores."""
    learner = json.loads(booster.save_config())["learner"]
    margin = learner["objective"]["name"] == "multi:softmax"
    if learner["gradient_booster"]["name"] == "gblinear":
        answer = booster.predict(xgboost.DMatrix(table), output_margin=margin)
    else:
        answer = booster.inplace_predict(table, predict_type="margin" if margin else "value")
    return scipy.special.softmax(answer, axis=1) if margin else answer


def _classifies(model: Any, objective: str) -> bool:
    if isinstance(model, xgboost.Booster):
        return objective.startswith(("binary:", "multi:")) and objective != "binary:logitraw"
    return isinstance(model, xgboost.XGBClassifier)


def _linked(program: Program, margins: Features, objective: str) -> Features:
    """Applies the objective's function. numpy's FP32 exp rounds otherwise than C's, so exp is taken in FP64."""
    if objective in _LOGISTIC:
        powers = program.apply("exp", program.apply("negative", margins))
        return program.apply("reciprocal", program.apply("add", powers, 1, fp32=True), fp32=True)
    if objective in _LOGARITHMIC:
        return program.add("identity", program.apply("exp", margins), fp32=True)
    if objective == "binary:hinge":
        return program.apply("greater", margins, 0)
    return program.add("softmax", margins) if objective.startswith("multi:") else margins


def _as_xgboost_sees(program: Program, model: Any, x: Features, learner: dict[str, Any]) -> Features:
    """Adds the steps that XGBoost takes before its trees: codes for categories, FP32, and other spellings of a gap."""
    x, booster = list(x), learner["gradient_booster"]
    saved = booster.get("gbtree", booster)["model"].get("cats", {}).get("enc")
    for index, kind in enumerate(learner.get("feature_types") or ()):
        column = x[index].column if x[index].is_raw else None
        if kind == _BOOLEAN and column:
            column.stated = column.stated or "BOOL"
        elif kind == _CATEGORICAL and saved and saved[index]["values"]:
            x[index] = program.category_codes(
                x[index], _categories(program, saved[index], x[index]), strict=True
            )
        elif kind == _CATEGORICAL and column:
            if column.stated == "BYTES":
                raise cannot_convert(
                    f"The model does not have the names of the categories of {column.name!r}. "
                    "Train it with XGBoost 3.1 or later, which saves them."
                )
            column.landmarks += range(32)
            program.notes.append(
                f"{column.name} takes the codes of its categories, as the model has no names."
            )
    is_sparse = any(each.is_sparse for each in x)
    x = program.add("identity", x, fp32=True)
    if is_sparse:  # a sparse matrix leaves its zeros out, and XGBoost takes what is left out for a gap
        x = program.add("substitute", x, value=0, by=np.nan)
    missing = getattr(model, "missing", None)
    if missing is not None and not np.isnan(missing):
        x = program.add("substitute", x, value=float(np.float32(missing)), by=np.nan)
    return x


def _categories(program: Program, saved: dict[str, Any], feature: Feature) -> list[Any]:
    if "offsets" not in saved:
        return list(np.array(saved["values"]).astype(_CATEGORY_TYPES[saved["type"]]))
    text = bytes(each % 256 for each in saved["values"])
    if not text.isascii() and minor(program.saved_by.get("XGBoost", xgboost.__version__)) < (3, 4):
        name = feature.column.name if feature.column else ""
        raise cannot_convert(
            f"The categories of {name!r} have characters outside ASCII, and XGBoost before 3.4 saves such names cut "
            "short. Train the model with 3.4, or encode the column with an OrdinalEncoder in a Pipeline."
        )
    return [text[start:end].decode() for start, end in pairwise(saved["offsets"])]


def _groups(program: Program, model: Any, booster: dict[str, Any], base: Any) -> list[list[Tree]]:
    """Gives the trees that `predict` uses, by the output that they add to."""
    saved = booster.get("gbtree", booster)["model"]
    count, best = len(saved["trees"]), booster_of(model).attr("best_iteration")
    if best is not None and (stop := saved["iteration_indptr"][int(best) + 1]) < count:
        if isinstance(model, xgboost.Booster):
            program.notes.append(
                f"All {count} trees are used, as by Booster.predict. To serve only those up to the best iteration, "
                f"save booster[:{int(best) + 1}]."
            )
        else:
            program.notes.append(f"Training stopped early, so {stop} of the {count} trees are used.")
            count = stop
    if not count:
        raise cannot_convert("The model has no trees. Train it for at least one round.")
    weights = booster.get("weight_drop") or saved.get("weight_drop")
    groups: list[list[Tree]] = [[] for _ in range(max(saved["tree_info"]) + 1)]
    for index, group in enumerate(saved["tree_info"][:count]):
        tree, start = _tree(saved["trees"][index]), np.resize(base, len(groups))[group]
        # Until 3.3, XGBoost predicts with each tree of a dart model alone, and takes the base off again.
        if booster["name"] == "dart":
            tree = replace(tree, values=tree.values + start - start)
        if weights:
            tree = replace(tree, values=tree.values * np.float32(weights[index]))
        groups[group].append(tree)
    return groups


def _tree(saved: dict[str, Any]) -> Tree:
    if int(saved["tree_param"]["size_leaf_vector"]) > 1:
        raise unsupported("multi_strategy='multi_output_tree'")
    left, right = np.array(saved["left_children"]), np.array(saved["right_children"])
    conditions = np.array(saved["split_conditions"], np.float32)
    spans = zip(
        saved["categories_nodes"], saved["categories_segments"], saved["categories_sizes"], strict=True
    )
    categories = {
        node: saved["categories"][start : start + size] for node, start, size in spans if left[node] >= 0
    }
    swapped = np.isin(np.arange(len(left)), list(categories))  # XGBoost lists the categories that go right
    return Tree(
        np.where(swapped, right, left),
        np.where(swapped, left, right),
        saved["split_indices"],
        np.nextafter(conditions, np.float32(-np.inf)),  # only a value below the condition goes left
        np.array(saved["default_left"], bool) ^ swapped,
        conditions,
        categories,
    )
