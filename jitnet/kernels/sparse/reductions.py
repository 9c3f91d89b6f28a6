"""Reductions of a sparse tensor to a dense one, and the softmax of its stored values.

Each takes the `totals` of the values. Absent entries are zeros, or are skipped if `stored`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import reductions
from jitnet.kernels.creation import full
from jitnet.kernels.movement import reshape, squeeze
from jitnet.kernels.sparse.patterns import Points
from jitnet.kernels.sparse.values import once, sampled
from jitnet.kernels.utils.precision import float_type, widened
from jitnet.lang import Scalar, Value

_DENSE: dict[str, Callable[..., Value]] = {
    "add": reductions.sum,
    "mul": reductions.prod,
    "max": reductions.amax,
    "min": reductions.amin,
}


def _identity(combine: str, dtype: jl.DType) -> Any:
    if combine in ("add", "mul"):
        return int(combine == "mul")
    least, greatest = jl.limits(dtype)
    return least if combine == "max" else greatest


@dataclass(frozen=True)
class _Segments:
    """The entries, grouped by their element of the result. Results keep all axes."""

    points: Points
    first: Value | None
    dense_shape: jl.Shape
    axes: Sequence[int]
    stored: bool

    def combined(self, combine: str, terms: Value) -> Value:
        """Reduce the stored `terms` of each segment."""
        points, depth = self.points, len(self.points.shape)
        dense = [k - depth + 1 for k in self.axes if k >= depth]
        outer = [1 if k in self.axes else length for k, length in enumerate(points.shape)]
        terms = once(self.first, terms, _identity(combine, terms.dtype))
        if len(self.axes) - len(dense) == depth:
            whole = _DENSE[combine](terms, [0, *dense], keepdims=True)
            return reshape(whole, (*outer, *whole.shape[1:]))
        parts = _DENSE[combine](terms, dense, keepdims=True)

        def step(entry: Scalar, *rest: Scalar) -> tuple[Any, Scalar]:
            target = (0 if k in self.axes else i for k, i in enumerate(points.at(entry)))
            return (*target, *rest), parts[entry, *rest]

        start = full((*outer, *parts.shape[1:]), _identity(combine, parts.dtype), parts.dtype)
        return jl.scatter(start, parts.shape, step, combine)

    @property
    def length(self) -> int:
        """The number of elements in a segment, stored or not."""
        return math.prod((*self.points.shape, *self.dense_shape)[k] for k in self.axes)

    def count(self) -> Value:
        """The number of stored elements in each segment."""
        depth = len(self.points.shape)
        width = math.prod(self.dense_shape[k - depth] for k in self.axes if k >= depth)
        ones = full((self.points.nnz, *[1] * len(self.dense_shape)), 1, "int64")
        return self.combined("add", ones) * width

    def with_zeros(self, result: Value, meet: Callable[[Value, Scalar], Value]) -> Value:
        """`result`, and `meet(result, 0)` for each segment in which an absent entry counts."""
        if self.stored:
            return result
        met = meet(result, jl.cast(0, result.dtype))
        return jl.as_value(jl.where(self.count() < self.length, met, result))

    def spread(self, result: Value) -> Value:
        """For each stored element, the `result` of its segment."""
        return sampled(self.points, result, self.dense_shape)


def _mean(segments: _Segments, values: Value) -> Value:
    count = segments.count() if segments.stored else segments.length
    total = segments.combined("add", widened(values))
    return jl.cast(total / count, float_type(values.dtype))


def _prod(segments: _Segments, values: Value) -> Value:
    return segments.with_zeros(segments.combined("mul", values), lambda _, zero: jl.as_value(zero))


def _max(segments: _Segments, values: Value) -> Value:
    return segments.with_zeros(segments.combined("max", values), jl.maximum)


def _min(segments: _Segments, values: Value) -> Value:
    return segments.with_zeros(segments.combined("min", values), jl.minimum)


def _shifted_exponentials(segments: _Segments, values: Value) -> tuple[Value, Value]:
    """`exp(values - shift)` and the shift, which is each segment's maximum if that is finite."""
    peak = jl.stop_gradient(_max(segments, widened(values)))
    shift = jl.where(jl.isfinite(peak), peak, 0)
    return jl.exp(widened(values) - segments.spread(shift)), shift


def _logsumexp(segments: _Segments, values: Value) -> Value:
    powers, shift = _shifted_exponentials(segments, values)
    total = segments.with_zeros(
        segments.combined("add", powers),
        lambda total, _: total + (segments.length - segments.count()) * jl.exp(-shift),
    )
    return jl.cast(jl.log(total) + shift, float_type(values.dtype))


_REDUCTIONS: dict[str, Callable[[_Segments, Value], Value]] = {
    "sum": lambda segments, values: segments.combined("add", values),
    "mean": _mean,
    "prod": _prod,
    "max": _max,
    "min": _min,
    "logsumexp": _logsumexp,
}


@jl.define
def reduce(
    points: Points,
    first: Value | None,
    values: Value,
    name: str,
    axes: Sequence[int],
    keepdims: bool,
    stored: bool,
) -> Value:
    """The reduction `name` along `axes`, which are distinct and not negative."""
    result = _REDUCTIONS[name](_Segments(points, first, values.shape[1:], axes, stored), values)
    return result if keepdims else squeeze(result, axes)


@jl.define
def softmax(points: Points, first: Value | None, values: Value, axis: int) -> Value:
    """The softmax along `axis` of the stored values alone."""
    segments = _Segments(points, first, values.shape[1:], [axis], stored=True)
    powers, _ = _shifted_exponentials(segments, values)
    shares = powers / segments.spread(segments.combined("add", powers))
    return once(first, jl.cast(shares, float_type(values.dtype)))
