"""Builds sparsity patterns, and leaves out the tables that concrete coordinates do not need."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jitnet.lang as jl
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.locations import is_traced
from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.tensors import Tensor
from jitnet.errors import BoundsError, ShapeError
from jitnet.kernels.sparse import movement, patterns
from jitnet.kernels.sparse.patterns import Ordering, Pattern, Points
from jitnet.lang.tracing import ACTIVE, depend_on, untraced
from jitnet.utils import pytree

P = ParamSpec("P")
R = TypeVar("R")

_SHORT_AXIS, _POINTERS_PER_ENTRY = 1 << 16, 32
"""A matrix is compressed unless an axis exceeds both. Its pointers would then dwarf its entries."""

indices_of = builtin(patterns.indices_of)
compressed = builtin(patterns.compressed)
_points_of = builtin(patterns.points_of, sizes=["shape"])
_least_step = builtin(patterns.least_step)
_row_major = builtin(patterns.row_major)
_column_major = builtin(patterns.column_major)
_first_entries = builtin(patterns.first_entries)
_search = builtin(patterns.search)
_selected = builtin(patterns.selected)
_distinct = builtin(patterns.distinct, sizes=["nnz"])
_matched = builtin(patterns.matched)
_join = builtin(movement.join)


def is_constant(x: Any) -> bool:
    """Whether a tensor or a setting is known while a function is traced, and can never change."""
    if isinstance(x, TensorBase):
        return type(x) is Tensor and not is_traced(x) and not x._shared
    return not isinstance(x, jl.Value | jl.Scalar)


def hoisted(function: Callable[P, R]) -> Callable[P, R]:
    """In a trace, run `function` at once if its arguments are constant, and not in each call."""

    @functools.wraps(function)
    def run(*args: P.args, **keywords: P.kwargs) -> R:
        leaves = [] if ACTIVE.get() is None else pytree.flatten((args, keywords))[0]
        if not leaves or not all(map(is_constant, leaves)):
            return function(*args, **keywords)
        for leaf in leaves:
            depend_on(leaf)
        with untraced():
            return function(*args, **keywords)

    return run


def pattern_of(points: Points) -> Pattern:
    """Sort and compress `points`. Traced ones are taken to be unsorted, and to hold duplicates."""
    rows, first = Ordering(), None
    if points.nnz > 1:
        is_known = ACTIVE.get() is None
        step = _least_step(points, rows).item() if is_known else -1
        if step < 0:
            rows = _row_major(points)
            step = _least_step(points, rows).item() if is_known else 0
        first = None if step else _first_entries(points, rows)
    is_worth = all(n <= _SHORT_AXIS or n <= _POINTERS_PER_ENTRY * points.nnz for n in points.shape)
    if len(points.shape) != 2 or not is_worth or not points.nnz:
        return Pattern(points, first, rows, None)
    columns = _column_major(points, rows)
    return Pattern(
        points,
        first,
        Ordering(rows.entries, *compressed(points, rows)),
        Ordering(columns.entries, *compressed(points.permuted((1, 0)), columns)),
    )


def check_size(shape: Sequence[int]) -> None:
    """Raise unless each element of `shape` has a flat index."""
    if math.prod(length for length in shape if type(length) is int) >= 2**63:
        raise ShapeError(f"a sparse tensor of shape {tuple(shape)} has 2**63 elements or more")


@hoisted
def derived(kernel: Callable[..., Points], *args: Any) -> Pattern:
    """The pattern of the points that `kernel(*args)` gives."""
    points = kernel(*args)
    check_size(points.shape)
    return pattern_of(points)


def of_indices(indices: Any, shape: tuple[int, ...], device: str) -> Pattern:
    """The pattern with an entry for each row of `indices`, which remember it for the next call."""
    depend_on(indices)
    known = getattr(indices, "_pattern", None)
    is_here = known and getattr(known.points.extents[0], "device", device) == device
    if known and is_here and known.points.shape == shape:
        return known  # type: ignore[no-any-return]
    try:
        pattern = derived(
            _points_of, indices.to(device) if is_constant(indices) else indices, shape
        )
    except BoundsError:
        raise BoundsError(
            f"an index is negative, or out of range for sparse axes of the shape {shape}"
        ) from None
    if is_constant(indices) and all(map(is_constant, shape)):
        indices._pattern = pattern
    return pattern


@hoisted
def permuted(pattern: Pattern, axes: Sequence[int]) -> Pattern:
    """`pattern` with its axes in another order."""
    return pattern_of(pattern.points.permuted(axes))


@hoisted
def search(pattern: Pattern, wanted: Pattern) -> Any:
    """For each entry of `wanted`, the first entry of `pattern` at the same place, or else -1."""
    return _search(pattern.points, Ordering(pattern.rows.entries), wanted.points)


@hoisted
def coalesced(pattern: Pattern) -> tuple[Pattern, Any]:
    """The sorted pattern without duplicates, and the entry that each of its own comes from."""
    entries = _distinct(pattern.first, Ordering(pattern.rows.entries), pattern.points.nnz)
    return pattern_of(_selected(pattern.points, entries)), entries


@hoisted
def union(pattern: Pattern, other: Pattern) -> Pattern:
    """The entries of `pattern`, and then those of `other` that it lacks."""
    if pattern is other:
        return pattern
    extra = _matched(other.first, search(pattern, other), False)
    if not extra.shape[0]:
        return pattern
    return pattern_of(_join([pattern.points, _selected(other.points, extra)], None))


@hoisted
def intersection(pattern: Pattern, other: Pattern) -> Pattern:
    """The entries of `pattern` that `other` has too."""
    if pattern is other:
        return pattern
    common = _matched(pattern.first, search(other, pattern), True)
    is_all = common.shape[0] == pattern.points.nnz
    return pattern if is_all else pattern_of(_selected(pattern.points, common))
