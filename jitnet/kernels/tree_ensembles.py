"""Inference for ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.lookups import entry, within
from jitnet.lang import Scalar, Value

LESS, EQUAL, GREATER, MISSING, MEMBER = 1, 2, 4, 8, 16
"""Bit flags for the outcome of comparing a feature with a node. MISSING is for NaN."""


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees, as tables with a row for each node. A leaf has no test, and is its own child."""

    roots: NDArray[np.int64]
    features: NDArray[np.int64]
    thresholds: NDArray[Any]
    tests: NDArray[np.int64]
    """The bit mask of the outcomes for which a node's test is true."""
    children: NDArray[np.int64]
    """For each node, its (false, true) children."""
    members: NDArray[Any] | None = None
    """For each node, the set that MEMBER tests, padded with NaN."""

    def depths(self) -> list[int]:
        """The depth of each tree."""
        inner = self.tests != 0
        height = np.zeros(len(inner), int)
        for steps in range(len(inner) + 1):
            height = np.where(inner, height[self.children].max(axis=1) + 1, 0)
            depths = height[self.roots]
            if depths.max(initial=0) <= steps:
                return list(map(int, depths))
        raise ArgumentError("the nodes of a tree form a cycle")


@jl.define
def leaves(x: Value, forest: Forest) -> Value:
    """The leaf that each row of `x` reaches in each tree, with shape (trees, rows)."""
    if x.ndim != 2 or x.shape[1] <= forest.features.max(initial=0):
        needed = forest.features.max(initial=0) + 1
        raise ShapeError(f"the trees take rows of {needed} features, but the shape is {x.shape}")
    roots, depths, features, tests, children = (
        jl.constant(table, "int32")
        for table in (forest.roots, forest.depths(), forest.features, forest.tests, forest.children)
    )
    thresholds = jl.constant(forest.thresholds)
    members = None if forest.members is None else jl.constant(forest.members)

    def process(tree: Scalar, row: Scalar) -> Scalar:
        def descend(_: Scalar, node: Scalar) -> Scalar:
            feature = x[row, within(entry(features, node), x.shape[1])]
            outcome = _compared(feature, entry(thresholds, node))
            if members is not None:
                among = (entry(members, node, k) == feature for k in jl.range(members.shape[1]))
                outcome = outcome | jl.where(jl.any(among), MEMBER, 0)
            return entry(children, node, jl.where(entry(tests, node) & outcome != 0, 1, 0))

        leaf: Scalar = jl.fold(depths[tree], roots[tree], descend)
        return leaf

    return jl.compute((len(forest.roots), x.shape[0]), process)


def _compared(x: Scalar, threshold: Scalar) -> Scalar:
    unordered = jl.where(x == threshold, EQUAL, MISSING)
    outcome = jl.where(x < threshold, LESS, jl.where(x > threshold, GREATER, unordered))
    return jl.cast(outcome, "int32")


@jl.define
def votes(reached: Value, weights: Value, combine: Callable[[Iterable[Any]], Scalar]) -> Value:
    """Reduce the (nodes, targets) `weights` of the leaves that a row `reached`, over all trees."""
    trees, rows = reached.shape

    def process(row: Scalar, target: Scalar) -> Scalar:
        return combine(entry(weights, reached[tree, row], target) for tree in jl.range(trees))

    return jl.compute((rows, weights.shape[1]), process)
