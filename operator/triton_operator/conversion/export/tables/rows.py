"""Makes the rows of a tabular model's proof from the model's own splits and categories.

Rows are encoded as the runtime holds them: an array of [columns, rows], with codes for texts and NaN for gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_operator.conversion.export.tables.program import Column, Program
from triton_operator.conversion.runtime.tables.table_model import TEXT_UNIT, TableModel, TableStep
from triton_operator.conversion.runtime.tables.trees import Trees

_ORDINARY, _FEWEST, _MOST = 1000, 1000, 40_000
# These bound the proof's time: the values that all rows have in all slots, and the nodes that they visit.
_MOST_CELLS, _MOST_VISITS, _USUAL_DEPTH = 8_000_000, 120_000_000, 12
_ROUNDS, _FIRST_SPLITS, _ROWS_FOR_A_SPLIT = 4, 1000, 4
_LARGE = (1_700_000_001.0, 1_700_000_000_123.0, 1.7e18, 2.0**24 + 1, -1_700_000_001.0)
_SMALL = (0.0, 1.0, -1.0, -0.5, 1e-40)
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class ProofRows:
    """The rows on which a converted model is compared with its library, by kind."""

    ordinary: Any
    """Rows between the thresholds, with known categories."""
    odd: Any
    """Rows with gaps, unseen categories, and large and small numbers."""
    at_thresholds: Any
    infinite: Any
    tried: int
    """How many of the model's distinct numeric thresholds have rows."""
    thresholds: int


def make_rows(program: Program, model: TableModel) -> ProofRows:
    random, columns = np.random.default_rng(0), program.columns
    ensembles = [_Splits(program, model, index) for index in program.tree_inputs]
    visits = sum(each.trees.roots.size * min(each.trees.depth, _USUAL_DEPTH) for each in ensembles)
    budget = int(np.clip(min(_MOST_CELLS / model.slots, _MOST_VISITS / (visits + 1)), _FEWEST, _MOST))
    start = _ordinary(columns, 1, random)
    for each in ensembles:
        each.add_landmarks(start, min(_FIRST_SPLITS, budget // 4) // len(ensembles) + 1, random)
    most_categories = max(len(column.categories) for column in columns)
    ordinary = _ordinary(columns, min(max(_ORDINARY, most_categories), budget), random)
    share = budget // _ROWS_FOR_A_SPLIT // max(1, len(ensembles)) + 1
    at_thresholds = [
        rows for each in ensembles for rows in each.rows_at(ordinary[:, :_ORDINARY], share, random)
    ]
    numeric = [each.index for each in columns if each.is_used and each.data_type == "FP64"]
    changes = [(index, value) for index in (*numeric[:2], *numeric[2:][-2:]) for value in (np.inf, -np.inf)]
    return ProofRows(
        ordinary,
        _odd(columns, ordinary, budget, random),
        np.hstack([ordinary[:, :0], *at_thresholds]),
        _changed(ordinary, changes),
        sum(each.tried for each in ensembles),
        sum(each.count for each in ensembles),
    )


def _ordinary(columns: Sequence[Column], count: int, random: np.random.Generator) -> Any:
    rows = np.zeros((len(columns), count))
    for column, values in zip(columns, rows, strict=True):
        known = [column.code_of(each) for each in column.categories]
        if column.data_type == "BOOL":
            known = known or [0, 1]
        if known or column.data_type == "BYTES":
            values[:] = random.permutation(np.resize(known or [-TEXT_UNIT], count))
            continue
        marks = np.unique(column.landmarks or [0.0, 1.0])
        margin = (marks[-1] - marks[0]) / len(marks) or 1
        lowest = marks[0] / 2 if marks[0] >= 0 else marks[0] - margin  # the model may take a logarithm
        marks = np.unique([lowest, *marks, marks[-1] + margin])
        values[:] = np.interp(random.uniform(0, len(marks) - 1, count), np.arange(len(marks)), marks)
    return rows


def _odd(columns: Sequence[Column], ordinary: Any, budget: int, random: np.random.Generator) -> Any:
    """Gives rows with one odd value each, then rows with several gaps, then a row of nothing but gaps."""
    changes, used = [], [each for each in columns if each.is_used and each.data_type != "BOOL"]
    for column in used:
        if column.data_type == "BYTES":
            values = [np.nan, -TEXT_UNIT] * 4
        else:
            values = [np.nan] * 4 + [*_LARGE, *_SMALL, *column.landmarks[:8]]
        changes += [(column.index, value) for value in values]
    single = _changed(ordinary, [changes[at] for at in random.permutation(len(changes))[:budget]])
    several = ordinary[:, :200].copy()
    chance = np.linspace(0.05, 1, several.shape[1]) ** 2
    for column in used:
        several[column.index, random.random(len(chance)) < chance] = np.nan
    return np.hstack([single, several])


def _changed(ordinary: Any, changes: Sequence[tuple[int, float]]) -> Any:
    rows = ordinary[:, np.arange(len(changes)) % ordinary.shape[1]]
    for row, (column, value) in enumerate(changes):
        rows[column, row] = value
    return rows


class _Splits:
    """The numeric splits of one ensemble of trees. Splits with the same feature and threshold count as one."""

    def __init__(self, program: Program, model: TableModel, step: int) -> None:
        self._model, self._columns, self._reads = model, program.columns, model.steps[step].reads
        self._before = _leading_to(model, step)
        self.trees: Trees = model.steps[step].function
        sources = [each.column for each in program.tree_inputs[step]]
        numeric = [
            each.index if each and each.data_type == "FP64" and not each.categories else -1
            for each in sources
        ]
        self._column = np.array(numeric)[self.trees.feature]
        nodes = np.arange(len(self._column))
        inner = nodes[self.trees.children[::2] != nodes]
        self._parent = np.full(len(nodes), -1)
        self._parent[self.trees.children.reshape(-1, 2)[inner]] = inner[:, None]
        self._nodes = inner[(self._column[inner] >= 0) & (np.abs(self.trees.threshold[inner]) < _LARGEST)]
        keys = self.trees.feature[self._nodes] + 1j * self.trees.threshold[self._nodes]
        distinct, self._split = np.unique(keys, return_inverse=True)
        self.count, self.tried = len(distinct), 0

    def add_landmarks(self, row: Any, count: int, random: np.random.Generator) -> None:
        """Adds some of the thresholds, in each column's own unit, to the columns' landmarks."""
        nodes = random.permutation(self._nodes)[:count]
        below, _, found = self._crossings(np.repeat(row, len(nodes), axis=1), nodes)
        for column, value in zip(self._column[nodes][found], below[found], strict=True):
            self._columns[column].landmarks.append(float(value))

    def rows_at(self, rows: Any, budget: int, random: np.random.Generator) -> list[Any]:
        """Gives rows that reach a split and lie right at its threshold, for as many splits as the budget allows.

        The rows of each round go to both sides of their splits, and so reach further splits for the next round.
        """
        made, is_open = [], np.ones(self.count, bool)
        for _ in range(_ROUNDS):
            if not (is_open.any() and rows.size and self.tried < budget):
                break
            visitor = self._visitors(rows)[self._nodes]
            reached = random.permutation(np.flatnonzero((visitor >= 0) & is_open[self._split]))
            firsts = np.sort(np.unique(self._split[reached], return_index=True)[1])
            chosen = reached[firsts][: budget - self.tried]
            is_open[self._split[chosen]] = False
            nodes, bases = self._nodes[chosen], rows[:, visitor[chosen]]
            below, above, found = self._crossings(bases, nodes)
            self.tried += int(found.sum())
            for values in (below.astype(np.float32), above.astype(np.float32), below, above):
                bases[self._column[nodes], np.arange(len(nodes))] = values
                made.append(bases[:, found])
            rows = np.hstack(made[-2:])
        return made

    def _visitors(self, rows: Any) -> Any:
        """Gives, for each node, one of the rows that reach it, or -1."""
        visitor = np.full(len(self._parent), -1)
        for start, part in self._model.in_parts(rows):
            with np.errstate(invalid="ignore"):
                leaves = self.trees.leaves(self._model.compute(part, self._before)[0][self._reads])
            visitor[leaves] = start + np.arange(part.shape[1])
        nodes = np.flatnonzero(visitor >= 0)
        while (nodes := nodes[self._parent[nodes] >= 0]).size:
            visitor[self._parent[nodes]] = visitor[nodes]
            nodes = np.unique(self._parent[nodes])
        return visitor

    def _crossings(self, rows: Any, nodes: Any) -> tuple[Any, Any, Any]:
        """Finds, for each row, the two neighbouring FP64 values of a column between which its node changes sides.

        The search is a bisection through the steps before the trees, so it also undoes scalers and FP32 rounding.
        The third array says for which rows there are such values.
        """
        rows, each = rows.copy(), np.arange(len(nodes))
        slots, threshold = self._reads[self.trees.feature[nodes]], self.trees.threshold[nodes]

        def goes_right(ranks: Any) -> Any:
            rows[self._column[nodes], each] = _number_at(ranks)
            return self._model.compute(rows, self._before)[0][slots, each] > threshold

        high = np.full(len(nodes), _LARGEST).view(np.int64)
        low = -high
        at_low = goes_right(low)
        found = at_low != goes_right(high)
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            same = goes_right(middle) == at_low
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        return _number_at(low), _number_at(high), found


def _leading_to(model: TableModel, step: int) -> list[TableStep]:
    """Lists the steps whose results a step needs. Other trees are left out, as no threshold is traced through them."""
    needed, found = np.zeros(model.slots, bool), []
    needed[model.steps[step].reads] = True
    for each in reversed(model.steps[:step]):
        if needed[each.writes].any() and not isinstance(each.function, Trees):
            needed[each.reads] = True
            found.append(each)
    return found[::-1]


def _number_at(ranks: Any) -> Any:
    """Gives the FP64 numbers at these places in the order of all FP64 numbers, in which zero has place 0."""
    return np.abs(ranks).view(np.float64) * np.sign(ranks)
