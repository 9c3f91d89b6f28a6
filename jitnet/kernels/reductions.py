"""Reductions and cumulative scans along axes."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterator

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.kernels.movement import flip, ravel, squeeze
from jitnet.kernels.subgradients import root
from jitnet.kernels.utils.axes import Axes, ndrange, normalize_axes, replaced
from jitnet.kernels.utils.precision import element, float_type, widened
from jitnet.lang import Scalar, Value

_LONG_AXIS = 1 << 10


def reduce(
    reduction: Callable[[Iterator[Scalar]], Scalar], x: Value, axis: Axes, keepdims: bool = False
) -> Value:
    """Apply `reduction` to the elements along `axis`, in row-major order."""
    axes = sorted(normalize_axes(axis, x.ndim))
    shown = [k for k in range(x.ndim) if keepdims or k not in axes]

    def elements(index: tuple[Scalar, ...]) -> Iterator[Scalar]:
        for point in ndrange([x.shape[k] for k in axes]):
            position = dict(zip(shown, index, strict=True)) | dict(zip(axes, point, strict=True))
            yield x[[position[k] for k in range(x.ndim)]]

    shape = [1 if k in axes else x.shape[k] for k in shown]
    return jl.compute(shape, lambda *index: reduction(elements(index)))


def count(x: Value, axis: Axes) -> int:
    """How many elements go into each result of a reduction along `axis`."""
    return math.prod(x.shape[k] for k in normalize_axes(axis, x.ndim))


def _sum_type(x: Value, dtype: DTypeLike | None) -> jl.DType:
    """The type of a sum or product: as in numpy, integers widen to 64 bits."""
    if dtype is None and not jl.is_float(x.dtype):
        dtype = "uint64" if x.dtype.kind == "u" else "int64"
    return x.dtype if dtype is None else jl.as_dtype(dtype)


@jl.define
def sum(
    x: Value, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    """The sum along `axis`. Integers add up in 64 bits, unless `dtype` is set."""
    return reduce(lambda terms: jl.sum(terms, _sum_type(x, dtype)), x, axis, keepdims)


@jl.define
def prod(
    x: Value, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    """The product along `axis`. Integers multiply in 64 bits, unless `dtype` is set."""
    return reduce(lambda terms: jl.prod(terms, _sum_type(x, dtype)), x, axis, keepdims)


@jl.define
def mean(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The average along `axis`."""
    dtype = float_type(x.dtype)
    return reduce(lambda terms: jl.sum(terms, dtype) / count(x, axis), x, axis, keepdims)


@jl.define
def amax(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The maximum along `axis`. NaN propagates, and an empty axis gives the dtype's least value."""
    return reduce(jl.max, x, axis, keepdims)


@jl.define
def amin(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The minimum along `axis`. NaN propagates, and an empty axis gives the dtype's top value."""
    return reduce(jl.min, x, axis, keepdims)


@jl.define
def any(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether any element along `axis` is nonzero."""
    return reduce(jl.any, x, axis, keepdims)


@jl.define
def all(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether all elements along `axis` are nonzero."""
    return reduce(jl.all, x, axis, keepdims)


@jl.define
def count_nonzero(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The number of nonzero elements along `axis`."""
    return sum(jl.cast(x, bool), axis, keepdims=keepdims)


def _position(sign: int, x: Value, axis: Axes, keepdims: bool) -> Value:
    """The index of the first maximum of `sign * x`, or of the first NaN.

    `jl.argmax` reads its terms twice. A long axis of floats is read once, for the maximum of 64-bit
    keys: an integer that is ordered as the element is, and then its index, counted from the end.
    """
    length, axes = count(x, axis), sorted(normalize_axes(axis, x.ndim))
    is_long = isinstance(length, int) and _LONG_AXIS <= length < 2**32
    if not (is_long and jl.is_float(x.dtype) and x.dtype.itemsize <= 4):
        return reduce(jl.argmax if sign > 0 else jl.argmin, x, axis, keepdims)
    wide = jl.stop_gradient(widened(x))

    def key(*index: Scalar) -> Scalar:
        size = jl.bitcast(abs(wide[index]), "int32")
        rank = jl.where(wide[index] * sign < 0, -size, size)
        flat = builtins.sum(index[k] * count(x, axes[n:]) for n, k in enumerate(axes, 1))
        high = jl.cast(jl.where(jl.isnan(wide[index]), 2**31 - 1, rank), "int64") << 32
        return high | length - 1 - flat

    best = amax(jl.compute(x.shape, key), axis, keepdims=keepdims)
    # The clamp changes nothing, but shows the compiler that the position is in range.
    return jl.clip(length - 1 - (best & 2**32 - 1), 0, length - 1)


@jl.define
def argmax(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The index of the first maximum along `axis`; over several axes, its flat index."""
    return _position(1, x, axis, keepdims)


@jl.define
def argmin(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The index of the first minimum along `axis`; over several axes, its flat index."""
    return _position(-1, x, axis, keepdims)


@jl.define
def var(x: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    """The variance along `axis`: `sum((x - mean) ** 2) / (count - ddof)`."""
    wide = widened(x)
    deviation = wide - mean(wide, axis, keepdims=True)
    freedom = builtins.max(count(x, axis) - ddof, 0)
    squares = sum(deviation * deviation, axis, keepdims=keepdims)
    return jl.cast(squares / freedom, float_type(x.dtype))


@jl.define
def std(x: Value, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    """The standard deviation. Where all elements are equal it is zero, and so is its gradient."""
    wide = widened(x)
    # The mean is rounded. Centring first makes the deviations of equal elements exactly zero.
    centred = wide - jl.stop_gradient(mean(wide, axis, keepdims=True))
    return jl.cast(root(var(centred, axis, ddof=ddof, keepdims=keepdims)), float_type(x.dtype))


@jl.define
def logsumexp(x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))` along `axis`, without overflow."""
    wide = widened(x)
    peak = jl.stop_gradient(amax(wide, axis, keepdims=True))
    shift = jl.where(jl.isfinite(peak), peak, 0)  # inf - inf would be NaN
    result = jl.log(sum(jl.exp(wide - shift), axis, keepdims=True)) + shift
    result = result if keepdims else squeeze(result, normalize_axes(axis, x.ndim))
    return jl.cast(result, float_type(x.dtype))


def _cumulative(
    combine: Callable[[Scalar, Scalar], Scalar],
    start: Scalar,
    x: Value,
    axis: int | None,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    x = ravel(x) if axis is None else x
    along = jl.normalize_axis(axis or 0, x.ndim)
    terms = jl.cast(flip(x, along) if reverse else x, start.dtype)

    def step(total: Scalar, *index: Scalar) -> Scalar:
        position = replaced(index, along, index[along] - int(exclusive))
        return combine(total, jl.load(terms, position, other=start))

    totals: Value = jl.scan(x.shape, along, start, step)
    return flip(totals, along) if reverse else totals


@jl.define
def cumsum(
    x: Value,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    """The cumulative sum along `axis`, which omits the current element if `exclusive`."""
    return _cumulative(operator.add, element(0, _sum_type(x, dtype)), x, axis, exclusive, reverse)


@jl.define
def cumprod(
    x: Value,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    """The cumulative product along `axis`, which omits the current element if `exclusive`."""
    return _cumulative(operator.mul, element(1, _sum_type(x, dtype)), x, axis, exclusive, reverse)


def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    """`log(exp(a) + exp(b))`, without overflow."""
    # `maximum` and `abs` are not differentiable at a tie, but each of these branches is.
    larger, smaller = jl.where(a < b, b, a), jl.where(a < b, a, b)
    total = larger + jl.log1p(jl.exp(smaller - larger))
    return jl.where(jl.isinf(a) & (a == b), a / 2 + b / 2, total)  # inf - inf would be NaN


@jl.define
def logcumsumexp(x: Value, axis: int | None = None) -> Value:
    """`log(cumsum(exp(x)))` along `axis`, without overflow."""
    return _cumulative(logaddexp, element(-jl.inf, float_type(x.dtype)), x, axis)
