"""Converters for the Reduce family, ArgMax and ArgMin, cumulative ops and TopK."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jitnet.lang as jl
from jitnet.graph.ops.operands import number, numbers
from jitnet.graph.ops.registry import converts
from jitnet.kernels import reductions, sorting
from jitnet.kernels.movement import flip
from jitnet.kernels.subgradients import root
from jitnet.kernels.utils.axes import Axes
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value

Reduction = Callable[..., Value]
"""A function of a value, its axes and the keyword `keepdims`."""


def _mean(x: Value, axes: Axes, keepdims: bool) -> Value:
    if jl.is_float(x.dtype):
        return reductions.mean(x, axes, keepdims=keepdims)
    return jl.truncdiv(reductions.sum(x, axes, keepdims=keepdims), reductions.count(x, axes))


def _exact(x: Value) -> Value:
    """`x` as a float type precise enough for its squares and logarithms."""
    return widened(x) if jl.is_float(x.dtype) else jl.cast(x, "float64")


def _sum_of_squares(x: Value, axes: Axes, keepdims: bool) -> Value:
    wide = widened(x) if jl.is_half(x.dtype) else x
    return reductions.sum(wide * wide, axes, keepdims=keepdims)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": reductions.sum,
    "ReduceProd": reductions.prod,
    "ReduceMax": reductions.amax,
    "ReduceMin": reductions.amin,
    "ReduceMean": _mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes, **kept: reductions.sum(abs(x), axes, **kept),
    "ReduceL2": lambda x, axes, **kept: root(_sum_of_squares(_exact(x), axes, **kept)),
    "ReduceLogSum": lambda x, axes, **kept: jl.log(reductions.sum(_exact(x), axes, **kept)),
    "ReduceLogSumExp": lambda x, axes, **kept: reductions.logsumexp(_exact(x), axes, **kept),
}


def _register(op_type: str, reduction: Reduction) -> None:
    def reduced(x: Value, axes: Axes, keepdims: int) -> Value:
        result = reduction(x, axes, keepdims=bool(keepdims))
        return result if result.dtype == x.dtype else jl.cast(result, x.dtype)

    @converts(op_type)
    def by_attribute(x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
        return reduced(x, axes or None, keepdims)

    @converts(op_type, since=13 if op_type == "ReduceSum" else 18)
    def by_input(
        x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        return reduced(x, numbers(axes) or (() if noop_with_empty_axes else None), keepdims)


for _op_type, _reduction in _REDUCTIONS.items():
    _register(_op_type, _reduction)


def _position_node(position: Reduction) -> Callable[..., Value]:
    def node(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        if not select_last_index:
            return position(x, axis, keepdims=bool(keepdims))
        from_the_end = position(flip(x, axis), axis, keepdims=bool(keepdims))
        return -from_the_end + (x.shape[axis] - 1)

    return node


converts("ArgMax")(_position_node(reductions.argmax))
converts("ArgMin")(_position_node(reductions.argmin))


def _cumulative_node(scan: Callable[..., Value]) -> Callable[..., Value]:
    def node(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        return scan(x, number(axis), x.dtype, exclusive=bool(exclusive), reverse=bool(reverse))

    return node


converts("CumSum")(_cumulative_node(reductions.cumsum))
converts("CumProd")(_cumulative_node(reductions.cumprod))


@converts("LogCumSumExp")
def cumulative_log_sum(x: Value, *, axis: int = 0) -> Value:
    return reductions.logcumsumexp(x, axis)


@converts("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return sorting.topk(x, k, axis)


# With `sorted=0` the order is unspecified, so a sorted result serves both.
@converts("TopK", since=10)
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    return sorting.topk(x, number(k), axis, bool(largest))
