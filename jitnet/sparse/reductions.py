"""Reductions of sparse tensors. Absent entries count as zeros, or are skipped if `stored`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.ops import arrays
from jitnet.eager.ops.elementwise import astype
from jitnet.kernels.sparse import reductions as kernels
from jitnet.kernels.utils.axes import Axes, normalize_axes
from jitnet.sparse.base import SparseBase, check_sparse

_reduce = builtin(kernels.reduce)
_softmax = builtin(kernels.softmax)


def _reduced(name: str, x: SparseBase, axis: Axes, keepdims: bool, stored: bool) -> Any:
    """The result is sparse if only dense axes are reduced, and absent entries stay zero."""
    axes, depth = normalize_axes(axis, x.ndim), x.sparse_axes
    if all(k >= depth for k in axes) and (
        stored or (name != "logsumexp" and all(x.shape[k] > 0 for k in axes))
    ):
        dense = tuple(k - depth + 1 for k in axes)
        return x.map(lambda values: getattr(arrays, name)(values, dense, keepdims=keepdims))
    return _reduce(x._pattern.points, x._pattern.first, x._totals(), name, axes, keepdims, stored)


def _accumulation(name: str, noun: str) -> Callable[..., Any]:
    def reduction(
        x: SparseBase,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        stored: bool = False,
    ) -> Any:
        result = _reduced(name, x if dtype is None else x.astype(dtype), axis, keepdims, stored)
        return result if dtype is None else astype(result, dtype)

    return _described(reduction, name, noun)


def _statistic(name: str, noun: str) -> Callable[..., Any]:
    def reduction(
        x: SparseBase, axis: Axes = None, *, keepdims: bool = False, stored: bool = False
    ) -> Any:
        return _reduced(name, x, axis, keepdims, stored)

    return _described(reduction, name, noun)


def _described(reduction: Callable[..., Any], name: str, noun: str) -> Callable[..., Any]:
    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = f"{noun} along `axis`: of all elements, or only of those `stored`."
    return reduction


sum = _accumulation("sum", "The sum")
prod = _accumulation("prod", "The product")
mean = _statistic("mean", "The average")
max = _statistic("max", "The maximum")
min = _statistic("min", "The minimum")
logsumexp = _statistic("logsumexp", "`log(sum(exp(x)))`")


def softmax(x: SparseBase, axis: int = -1) -> SparseBase:
    """The softmax of the stored values along `axis`. Absent entries stay absent."""
    check_sparse("jn.sparse.softmax", x)
    along = jl.normalize_axis(axis, x.ndim)
    return x.with_values(_softmax(x._pattern.points, x._pattern.first, x._totals(), along))
