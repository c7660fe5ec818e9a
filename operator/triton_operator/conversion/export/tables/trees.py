"""Joins the trees of any library into the one form that the runtime walks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from triton_operator.conversion.export.tables.precision import digits_show_fp32, note_scaled_in_fp32
from triton_operator.conversion.export.tables.program import Features, Program
from triton_operator.conversion.runtime.tables.trees import CODES


@dataclass(frozen=True)
class Tree:
    """One tree, as arrays with an entry for each node. The root is node 0."""

    left: Any
    """Negative for a leaf."""
    right: Any
    feature: Any
    threshold: Any
    """A value up to and including the threshold goes left."""
    gap_goes_left: Any
    values: Any
    """[nodes] or [nodes, outputs]"""
    left_categories: Mapping[int, Any] = field(default_factory=dict)
    """The categories that go left, for each node that splits by category."""


def add_trees(program: Program, x: Features, groups: Sequence[Sequence[Tree]], base: Any = 0.0) -> Features:
    """Adds a step that gives `base` plus the sum of each group's trees. The groups have equally many trees."""
    trees = [tree for group in groups for tree in group]
    sizes = [len(tree.left) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])

    def joined(name: str) -> Any:
        return np.concatenate([getattr(tree, name) for tree in trees])

    is_leaf = joined("left") < 0
    children = np.stack([joined("left"), joined("right")], axis=1) + np.repeat(roots, sizes)[:, None]
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    threshold, keys = np.where(is_leaf, 0, joined("threshold").astype(np.float64)), [np.zeros(0, np.int64)]
    for root, tree in zip(roots, trees, strict=True):
        for node, categories in tree.left_categories.items():
            threshold[root + node] = np.nan
            keys.append((root + node) * CODES + np.asarray(categories, np.int64))
    values = joined("values").reshape(len(is_leaf), -1)
    values[~is_leaf] = 0
    shape = (len(groups), values.shape[1])
    note_scaled_in_fp32(program, x, *splits_of(groups), digits_show_fp32)
    return program.add(
        "trees",
        x,
        shape[0] * shape[1],
        roots=roots.reshape(len(groups), -1),
        depth=_depth(roots, children, is_leaf),
        feature=np.where(is_leaf, 0, joined("feature")).astype(np.int64),
        threshold=threshold,
        gap_goes_right=~joined("gap_goes_left").astype(bool),
        children=children.ravel(),
        left_categories=np.sort(np.concatenate(keys)),
        values=values,
        base=np.broadcast_to(np.ravel(base), shape[0] * shape[1]).reshape(shape).astype(values.dtype),
    )


def splits_of(groups: Sequence[Sequence[Tree]]) -> tuple[Any, Any]:
    """Gives the feature and the threshold of every split."""
    trees = [tree for group in groups for tree in group]
    is_split = np.concatenate([tree.left for tree in trees]) >= 0
    features = np.concatenate([tree.feature for tree in trees])[is_split].astype(np.int64)
    return features, np.concatenate([tree.threshold for tree in trees])[is_split]


def bits_of(words: Any) -> Any:
    """Lists the members of a bit set that is kept in words of 32 bits."""
    return np.flatnonzero(np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little"))


def _depth(nodes: Any, children: Any, is_leaf: Any) -> int:
    depth = 0
    while (nodes := children[nodes[~is_leaf[nodes]]].ravel()).size:
        depth += 1
    return depth
