"""Converters for gathers, scatters and OneHot."""

from __future__ import annotations

from collections.abc import Callable

import jitnet.lang as jl
from jitnet.graph.ops.operands import number, single
from jitnet.graph.ops.registry import converts
from jitnet.kernels import indexing, movement
from jitnet.kernels.creation import full
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Operand, Value

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


@converts("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take(x, indices, axis)


@converts("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(x, axis, indices)


@converts("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(x, indices, batch_dims)


def _scattered(
    scatter: Callable[[Value, Operand, str], Value], x: Value, updates: Value, reduction: str
) -> Value:
    if reduction != "mean":
        return scatter(x, updates, "set" if reduction == "none" else reduction)
    counts = scatter(full(x.shape, 1), 1, "add")
    if jl.is_float(x.dtype):
        return jl.cast(scatter(widened(x), updates, "add") / counts, x.dtype)
    wide = "uint64" if x.dtype.kind == "u" else "int64"
    return jl.cast(scatter(jl.cast(x, wide), updates, "add") // jl.cast(counts, wide), x.dtype)


@converts("Scatter")
@converts("ScatterElements", reduction=_REDUCTIONS)
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    def scatter(base: Value, values: Operand, combine: str) -> Value:
        return indexing.scatter(base, axis, indices, values, combine)

    return _scattered(scatter, x, updates, reduction)


@converts("ScatterND", reduction=_REDUCTIONS)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    def scatter(base: Value, values: Operand, combine: str) -> Value:
        return indexing.scatter_nd(base, indices, values, combine)

    return _scattered(scatter, x, updates, reduction)


@converts("TensorScatter", mode=("linear", "circular"))
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    starts = full(cache.shape[:1], 0) if starts is None else starts
    return indexing.overwrite(cache, update, starts, axis, wrap=mode == "circular")


@converts("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    hot = indexing.one_hot(jl.cast(indices, "int64"), number(jl.cast(depth, "int64")), axis, bool)
    off, on = map(single, movement.split_sizes(movement.ravel(values), (1, 1)))
    return jl.where(hot, on, off)
