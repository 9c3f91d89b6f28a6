"""Tensor creation: fills, ranges, grids and identity matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import ArgumentError
from jitnet.kernels.movement import broadcast_to
from jitnet.kernels.utils.axes import as_shape
from jitnet.kernels.utils.precision import element
from jitnet.lang import Operand, Scalar, Value

_FLOAT64 = jl.as_dtype("float64")


@jl.define
def full(shape: int | Sequence[int], fill_value: Operand, dtype: DTypeLike | None = None) -> Value:
    """A tensor of `shape` filled with `fill_value`."""
    filling = fill_value if dtype is None else jl.cast(fill_value, dtype)
    return broadcast_to(jl.as_value(filling), shape)


@jl.define
def full_like(x: Value, fill_value: Operand, dtype: DTypeLike | None = None) -> Value:
    """A tensor filled with `fill_value`, with the shape and by default the dtype of `x`."""
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def steps_between(start: Any, stop: Any, step: Any) -> int:
    """The length of `arange(start, stop, step)`."""
    if step == 0:
        raise ArgumentError("the step of a range must not be zero")
    if all(isinstance(number, int | jl.Size) for number in (start, stop, step)):
        distance = stop - start if step > 0 else start - stop
        return 0 if distance <= 0 else (distance - 1) // abs(step) + 1
    steps = float(stop - start) / float(step)
    if not math.isfinite(steps):
        raise ArgumentError(f"a range from {start} to {stop} by {step} has no length")
    return max(math.ceil(steps), 0)


@jl.define
def progression(length: int, start: Operand, step: Operand, dtype: DTypeLike) -> Value:
    """`start + i * step` for each `i` below `length`, rounded once to `dtype`."""
    exact = _FLOAT64 if _is_fractional(start) or _is_fractional(step) else jl.as_dtype("int64")
    first, stride = element(start, exact), element(step, exact)
    return jl.compute(as_shape(length), lambda i: first + i * stride, dtype)


def _is_fractional(number: Operand) -> bool:
    return jl.is_float(number.dtype) if hasattr(number, "dtype") else isinstance(number, float)


@jl.define
def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
) -> Value:
    """`num` evenly spaced numbers from `start` to `stop`, which is included if `endpoint`."""
    result = jl.as_dtype("float32" if dtype is None else dtype)
    first, last = element(start, _FLOAT64), element(stop, _FLOAT64)
    intervals = jl.maximum(num - 1 if endpoint else num, 1)

    def process(i: Scalar) -> Scalar:
        point = jl.where(i == intervals, last, first + i * ((last - first) / intervals))
        return point if jl.is_float(result) else jl.floor(point)

    return jl.compute(as_shape(num), process, result)


@jl.define
def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike | None = None) -> Value:
    """An `N` by `M` matrix with ones on diagonal `k` (positive is above the main one)."""
    shape = as_shape((N, N if M is None else M))
    return jl.compute(shape, lambda i, j: j - i == k, "float32" if dtype is None else dtype)


@jl.define
def grid_coordinates(x: Value, shape: Sequence[int], axis: int) -> Value:
    """One result of `meshgrid`: the elements of `x` along `axis` of `shape`, and repeated."""
    return jl.compute(shape, lambda *index: x[jl.unravel(index[axis], x.shape)])
