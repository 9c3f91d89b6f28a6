"""Ops with data-dependent output shapes. Each reads a count back (a graph break), then selects."""

from __future__ import annotations

from typing import NamedTuple

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.kernels.creation import full
from jitnet.kernels.indexing import take
from jitnet.kernels.movement import flatten, moveaxis, ravel, stack
from jitnet.kernels.reductions import amax, argmax, count_nonzero, cumsum
from jitnet.kernels.sorting import argsort
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Operand, Scalar, Value


@jl.define
def flatnonzero(x: Value) -> Value:
    """The flat indices of the nonzero elements."""
    [count] = jl.known(count_nonzero(x))
    chosen = jl.cast(ravel(x), bool)
    before = cumsum(chosen, exclusive=True)

    def step(i: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        return before[i], i, chosen[i] & (before[i] < count)

    return jl.scatter(full(count, 0), chosen.shape, step, "set")


@jl.define
def argwhere(x: Value) -> Value:
    """The indices of the nonzero elements, one row for each."""
    flat = flatnonzero(x)
    if not x.ndim or x.size == 0:
        return full((flat.size, x.ndim), 0, "int64")
    return stack(_unraveled(flat, x), axis=1)


@jl.define
def nonzero(x: Value) -> tuple[Value, ...]:
    """The indices of the nonzero elements, as one vector for each axis."""
    return tuple(_unraveled(flatnonzero(x), x))


def _unraveled(flat: Value, x: Value) -> list[Value]:
    def along(axis: int) -> Value:
        return jl.elementwise(lambda position: jl.unravel(position, x.shape)[axis], flat)

    return [along(axis) for axis in range(x.ndim)]


@jl.define
def compress(condition: Value, x: Value, axis: int | None = None) -> Value:
    """The slices along `axis` where `condition` is true. With no axis, `x` is flattened."""
    if condition.ndim != 1:
        raise ShapeError(f"the condition must be a vector, but has the shape {condition.shape}")
    return take(x, flatnonzero(condition), axis)


class Unique(NamedTuple):
    """The result of `unique_all`."""

    values: Value
    indices: Value
    """The index of the first occurrence of each value."""
    inverse_indices: Value
    """For each element or slice of the input, its index in `values`."""
    counts: Value


@jl.define
def unique(x: Value, *, axis: int | None = None, sorted: bool = True) -> Value:
    """The distinct elements, or slices along `axis`; sorted, or in order of first occurrence."""
    return unique_all(x, axis, sorted=sorted).values


@jl.define
def unique_all(x: Value, axis: int | None = None, *, sorted: bool = True) -> Unique:
    """`unique`, with first indices, inverse indices and counts. All NaNs count as equal."""
    items = ravel(x) if axis is None else moveaxis(x, axis, 0)
    rows = flatten(stack([items], axis=1), 1)
    (length, width), order = rows.shape, _lexical_order(rows)

    def differs(i: Scalar) -> Scalar:
        here, previous = order[i], order[jl.maximum(i - 1, 0)]
        pairs = ((rows[here, k], rows[previous, k]) for k in jl.range(width))
        return (i == 0) | jl.any((a != b) & ~(jl.isnan(a) & jl.isnan(b)) for a, b in pairs)

    is_new = jl.compute(length, differs)
    starts, run = flatnonzero(is_new), cumsum(is_new) - 1
    firsts, inverse = take(order, starts), take(run, _inverted(order))
    counts = jl.compute(starts.shape, lambda j: jl.load(starts, j + 1, other=length) - starts[j])
    if not sorted:
        arrival = argsort(firsts)
        firsts, counts = take(firsts, arrival), take(counts, arrival)
        inverse = take(_inverted(arrival), inverse)
    return Unique(take(x, firsts, axis), firsts, inverse, counts)


def _lexical_order(rows: Value) -> Value:
    """Lexicographic argsort of `rows`: a stable sort by each column, from last to first."""
    length, width = rows.shape

    def by_column(k: Scalar, order: Value) -> Value:
        return take(order, argsort(jl.compute(length, lambda i: rows[order[i], width - 1 - k])))

    order: Value = jl.loop(width, jl.compute(length, lambda i: i), by_column)
    return order


def _inverted(permutation: Value) -> Value:
    return jl.scatter(permutation, permutation.shape, lambda i: (permutation[i], i), "set")


@jl.define
def non_max_suppression(
    boxes: Value,
    scores: Value,
    iou_threshold: Operand,
    score_threshold: Operand = -jl.inf,
    max_per_class: Value | int | None = None,
) -> Value:
    """Batched non-maximum suppression: a row (sample, class, box) for each kept box, best first.

    `boxes` is (samples, boxes, 4), holding two opposite corners, and `scores` is (samples, classes,
    boxes). Each iteration keeps one box per class, so the cost is O(boxes * kept boxes).
    """
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(
            "expected boxes (samples, boxes, 4) and scores (samples, classes, boxes), "
            f"but got {boxes.shape} and {scores.shape}"
        )
    if scores.size == 0:
        return full((0, 3), 0, "int64")
    boxes, count = widened(boxes), scores.shape[2]

    def keep_best(k: Scalar, state: tuple[Value, Value]) -> tuple[Value, Value]:
        left, kept = state
        best = argmax(left, 2, keepdims=True)
        slot = jl.compute(count, lambda i: i == k) & (amax(left, 2, keepdims=True) > -jl.inf)
        overlap = jl.compute(left.shape, lambda n, c, i: _iou(boxes, n, i, best[n, c, 0]))
        gone = (overlap > iou_threshold) | (jl.compute(count, lambda i: i) == best)
        return jl.where(gone, -jl.inf, left), jl.where(slot, best, kept)

    steps = count if max_per_class is None else jl.clip(max_per_class, 0, count)
    start = jl.where(scores > score_threshold, scores, -jl.inf), full(scores.shape, -1, "int64")
    _, kept = jl.loop(steps, start, keep_best, proceed=lambda state: amax(state[0]) > -jl.inf)
    slots = flatnonzero(kept >= 0)
    samples, classes, _ = _unraveled(slots, kept)
    return stack([samples, classes, take(kept, slots)], axis=1)


def _iou(boxes: Value, n: Scalar, i: Scalar, j: Scalar) -> Scalar:
    """Intersection over union of boxes `i` and `j` of sample `n`."""

    def lengths(axis: int) -> tuple[Scalar, Scalar, Scalar]:
        (a, b), (c, d) = ((boxes[n, box, axis], boxes[n, box, axis + 2]) for box in (i, j))
        start = jl.maximum(jl.minimum(a, b), jl.minimum(c, d))
        end = jl.minimum(jl.maximum(a, b), jl.maximum(c, d))
        return abs(a - b), abs(c - d), jl.maximum(end - start, 0)

    first, second, both = (h * w for h, w in zip(lengths(0), lengths(1), strict=True))
    return jl.where(both > 0, both / (first + second - both), 0)
