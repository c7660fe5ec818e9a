"""Asks a tabular model's own library for its answers, with a table such as its author would pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xgboost

from triton_operator.conversion.export.tables import lightgbm_model, xgboost_model
from triton_operator.conversion.export.tables.program import Column, Program, is_gap, plain
from triton_operator.conversion.export.tables.transformers import UNSEEN
from triton_operator.conversion.runtime.tables.table_model import FEATURES, TEXT_UNIT


@dataclass(frozen=True)
class LibraryAnswers:
    """What the model's own library answers for some rows."""

    values: Any
    """[rows, outputs]: the scores, or a regressor's values."""
    labels: Any = None


def label_of(value: Any) -> str:
    return str(plain(value))


def request_of(program: Program, rows: Any) -> dict[str, Any]:
    """Gives encoded rows as the tensors that a client would send."""
    if not program.named:
        return {FEATURES: np.ascontiguousarray(rows.T)}
    request = {}
    for column in (each for each in program.columns if each.is_used):
        values = rows[column.index]
        if column.data_type == "BYTES":
            values = np.array(
                [b"" if is_gap(each) else each.encode() for each in _texts(column, values)], object
            )
        request[column.name] = (values.astype(bool) if column.data_type == "BOOL" else values)[:, None]
    return request


def ask_library(model: Any, program: Program, rows: Any, classifies: bool) -> LibraryAnswers:
    try:
        return _ask(model, partial(_table, program, rows), classifies)
    except TypeError:
        # Truth values or texts beside numbers make a matrix of objects, and an encoder fitted on that needs one again.
        return _ask(model, lambda: _table(program, rows).astype(object), classifies)


def _ask(model: Any, make_table: Callable[[], Any], classifies: bool) -> LibraryAnswers:
    table = make_table()
    if isinstance(model, xgboost.Booster | lightgbm_model.Booster):
        is_xgboost = isinstance(model, xgboost.Booster)
        values: Any = xgboost_model.ask_booster(model, table) if is_xgboost else model.predict(table)
        if not classifies:
            return LibraryAnswers(values.reshape(len(table), -1))
        scores = np.stack([1 - values, values], axis=1) if values.ndim == 1 else values
        return LibraryAnswers(scores, scores.argmax(axis=1).astype(str))
    predicted = np.asarray(model.predict(table))
    if not classifies:
        return LibraryAnswers(predicted.reshape(len(table), -1))
    table = make_table()  # a step with copy=False has changed the first table
    scores = model.predict_proba(table) if hasattr(model, "predict_proba") else model.decision_function(table)
    scores = np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
    return LibraryAnswers(scores, np.array([label_of(each) for each in predicted.ravel()]))


def _table(program: Program, rows: Any) -> Any:
    if not (program.named or any(each.pandas_categories for each in program.columns)):
        return rows.T.astype(np.float32 if program.columns[0].stated == "FP32" else np.float64)
    return pd.DataFrame({each.name: _series(each, rows[each.index]) for each in program.columns})


def _series(column: Column, values: Any) -> Any:
    cells = _texts(column, values) if column.data_type == "BYTES" else values
    if column.pandas_categories is not None:
        known = set(column.pandas_categories)
        unseen = [each for each in dict.fromkeys(map(plain, cells)) if not is_gap(each) and each not in known]
        places = {each: place for place, each in enumerate([*column.pandas_categories, *unseen])}
        return pd.Categorical.from_codes([places.get(each, -1) for each in cells], list(places))
    if column.data_type == "BYTES":
        return pd.Series(cells, dtype=object)
    if column.gap is None:
        return pd.Series(np.where(np.isnan(values), None, values), dtype=object)
    return values.astype(
        {"BOOL": bool, "FP32": np.float32}.get(column.stated or column.data_type, np.float64)
    )


def _texts(column: Column, codes: Any) -> list[Any]:
    """Decodes a column of texts. Where the empty text is a category, a client cannot send a gap."""
    texts = {code: text for text, code in column.codes.items()} | {-TEXT_UNIT: UNSEEN}
    return [texts.get(code, "" if "" in column.codes else column.gap) for code in codes.tolist()]
