"""Reductions, scans and sorts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import binning, reductions, sorting
from jitnet.kernels.movement import reshape
from jitnet.kernels.utils.precision import widened
from jitnet.lang import DType, Scalar, Value
from jitnet.torch.ops.registry import convert_all, converts

Dims = int | Sequence[int] | None


def _axes(x: Value, dim: Dims) -> Dims:
    """In torch, an empty list means all axes, and a 0-d tensor has an axis 0."""
    return None if not x.ndim or (isinstance(dim, Sequence) and not dim) else dim


def along_axis(function: Callable[[Value, int], Any], x: Value, axis: int) -> Any:
    """`function(x, axis)`, whose results have the rank of `x`. That may be zero."""
    if x.ndim:
        return function(x, axis)
    results = function(reshape(x, (1,)), 0)
    return reshape(results, ()) if isinstance(results, Value) else [reshape(y, ()) for y in results]


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


def _accumulation(function: Callable[..., Value]) -> Callable[..., Value]:
    def convert(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: DType) -> Value:
        terms = x if x.dtype == dtype else jl.cast(x, dtype)
        return function(terms, _axes(x, dim), keepdims=keepdim)

    return convert


def _scan(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, axis, *, dtype: along_axis(function, jl.cast(x, dtype), axis)


def _with_indices(extreme: Callable[..., Value], place: Callable[..., Value]) -> Callable[..., Any]:
    return lambda *args: (_reduction(extreme)(*args), _reduction(place)(*args))


def _test(function: Callable[..., Value]) -> Callable[..., Value]:
    """Here an empty list means no axis."""
    return lambda x, dim=None, keepdim=False: function(x, dim if x.ndim else None, keepdims=keepdim)


@converts("var.correction prims::var")
def var(
    x: Value, dim: Dims, ddof: Any = 1, *, correction: Any = None, keepdim: bool = False
) -> Value:
    ddof = ddof if correction is None else correction
    return reductions.var(x, _axes(x, dim), ddof=ddof, keepdims=keepdim)


@converts("var_mean.correction")
def var_mean(x: Value, dim: Dims, *, correction: Any, keepdim: bool) -> tuple[Value, Value]:
    mean = reductions.mean(widened(x), _axes(x, dim), keepdims=keepdim)
    return var(x, dim, correction=correction, keepdim=keepdim), mean


@converts("sort sort.stable")
def sort(x: Value, *given: Any, dim: int = -1, descending: bool = False) -> Any:
    dim, descending = given or (dim, descending)
    return along_axis(lambda x, axis: jl.sort(x, axis, descending=descending), x, dim)


@converts("topk", when=lambda args: args["self"].ndim)
def topk(x: Value, k: int, dim: int, largest: bool, _: bool) -> tuple[Value, Value]:
    return sorting.topk(x, k, dim, largest)


def _running(is_better: Callable[[Scalar, Scalar], Scalar], x: Value, axis: int) -> Any:
    """The best element so far along `axis`, and its index. NaN and the later of equals win."""
    axis = jl.normalize_axis(axis, x.ndim)

    def step(state: tuple[Scalar, Scalar], *i: Scalar) -> tuple[Scalar, Scalar]:
        wins = (i[axis] == 0) | (x[i] != x[i]) | is_better(x[i], state[0])
        return jl.where(wins, x[i], state[0]), jl.where(wins, i[axis], state[1])

    return jl.scan(x.shape, axis, (jl.cast(0, x.dtype), jl.cast(0, "int64")), step)


@converts("searchsorted.Tensor")
def searchsorted(table: Value, x: Value, *, right: bool, side: str | None, sorter: Any) -> Value:
    return binning.searchsorted(table, x, sorter=sorter, right=right or side == "right")


@converts("bucketize.Tensor")
def bucketize(x: Value, boundaries: Value, *, right: bool) -> Value:
    return binning.searchsorted(boundaries, x, right=right)


convert_all(
    {
        "sum sum.dim_IntList prims::sum": _accumulation(reductions.sum),
        "mean mean.dim": _accumulation(reductions.mean),
        "prod prod.dim_int": _accumulation(reductions.prod),
        "amax max": _reduction(reductions.amax),
        "amin min": _reduction(reductions.amin),
        "argmax": _reduction(reductions.argmax),
        "argmin": _reduction(reductions.argmin),
        "logsumexp": _reduction(reductions.logsumexp),
        "any any.dim any.dims": _test(reductions.any),
        "all all.dim all.dims": _test(reductions.all),
        "max.dim": _with_indices(reductions.amax, reductions.argmax),
        "min.dim": _with_indices(reductions.amin, reductions.argmin),
        "cumsum": _scan(reductions.cumsum),
        "cumprod": _scan(reductions.cumprod),
        "cummax": functools.partial(along_axis, functools.partial(_running, operator.ge)),
        "cummin": functools.partial(along_axis, functools.partial(_running, operator.le)),
        "logcumsumexp": lambda x, axis: along_axis(reductions.logcumsumexp, x, axis),
    }
)
