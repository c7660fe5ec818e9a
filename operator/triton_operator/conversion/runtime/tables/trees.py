"""Runs an ensemble of decision trees: all rows go down all trees together, one level at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

CODES = 2**31
"""Every category of a split is a whole number below this."""
_LEVELS_AT_ONCE = 4


@dataclass(frozen=True)
class Trees:
    """The nodes of all trees, numbered through. A leaf is its own child."""

    roots: Any
    """[groups, trees]. Each group adds up to outputs of its own, as each class of a boosted model does."""
    depth: int
    feature: Any
    threshold: Any
    """A larger value goes right. NaN marks a split by category."""
    gap_goes_right: Any
    children: Any
    """The left child of node n is at 2n, and its right child at 2n + 1."""
    left_categories: Any
    """The sorted numbers node * CODES + category, for each category that goes left."""
    values: Any
    """[nodes, outputs], in the precision in which the library adds them up."""
    base: Any
    """[groups, outputs]. The sums start from here."""

    def __call__(self, x: Any) -> Any:
        terms = self.values.take(self.leaves(x), axis=0)
        terms[:, 0] += self.base[:, None]
        # Unlike sum, cumsum adds in the library's order. In FP32 another order gives another answer.
        sums = terms.cumsum(axis=1, out=terms)[:, -1]
        return sums.transpose(0, 2, 1).reshape(-1, x.shape[1])

    def leaves(self, x: Any) -> Any:
        """Gives the leaf that each row reaches in each tree, as [groups, trees, rows]. `x` is [features, rows]."""
        count, has_gaps, flat = x.shape[1], np.isnan(x).any(), x.T.ravel()
        reached = nodes = np.repeat(self.roots.ravel(), count)
        starts = np.tile(np.arange(count) * len(x), self.roots.size)
        places = np.arange(len(nodes))
        for level in range(1, self.depth + 1):
            value, threshold = flat.take(self.feature.take(nodes) + starts), self.threshold.take(nodes)
            right = value > threshold
            if self.left_categories.size:
                by_category = np.flatnonzero(np.isnan(threshold))
                right[by_category] = ~self._is_left_category(nodes[by_category], value[by_category])
            if has_gaps:
                gaps = np.flatnonzero(np.isnan(value))
                right[gaps] = self.gap_goes_right.take(nodes[gaps])
            nodes = self.children.take(2 * nodes + right)
            # Few paths are as long as the longest.
            if level % _LEVELS_AT_ONCE == 0 and level + 2 < self.depth:
                reached[places] = nodes
                unfinished = np.flatnonzero(self.children.take(2 * nodes) != nodes)
                nodes, starts, places = nodes[unfinished], starts[unfinished], places[unfinished]
        reached[places] = nodes
        return reached.reshape(*self.roots.shape, count)

    def _is_left_category(self, nodes: Any, value: Any) -> Any:
        keys = np.where((value >= 0) & (value < CODES), nodes * CODES + value.astype(np.int64), -1)
        return self.left_categories.take(self.left_categories.searchsorted(keys), mode="clip") == keys
