"""Binning: finding each value's place among sorted edges, and counting integers."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels import reductions
from jitnet.kernels.creation import full
from jitnet.kernels.lookups import within
from jitnet.kernels.movement import stack
from jitnet.lang import Operand, Scalar, Value

_SIZE_BITS = 48  # every size is below 2 ** 48


@jl.define
def searchsorted(
    a: Value,
    v: Operand,
    side: str | None = None,
    sorter: Value | None = None,
    *,
    right: bool = False,
    out_int32: bool = False,
) -> Value:
    """Binary search: the index at which each element of `v` would keep `a` sorted.

    It comes before equal elements, or after them with `side="right"` or `right=True`. `sorter`
    holds the indices that sort `a`, if it is unsorted. If `a` has several axes, each row of `v` is
    searched for in the same row of `a`. NaN counts as the greatest value.
    """
    if side not in (None, "left", "right") or (right and side == "left"):
        beside = " together with right=True" if right else ""
        raise ArgumentError(f"side must be 'left' or 'right', and cannot be {side!r}{beside}")
    values, after_equal = _as_values(v, a.dtype), right or side == "right"
    _check_search(a, values, sorter)
    length, dtype = a.shape[-1], "int32" if out_int32 else "int64"
    if length == 0:
        return full(values.shape, 0, dtype)
    steps = _bit_length(length)

    def process(*index: Scalar) -> Scalar:
        row, wanted = index[: a.ndim - 1], values[index]

        def bisect(k: Scalar, passed: Scalar) -> Scalar:
            """Decide one bit of the result, from the highest down."""
            count = passed + (1 << steps - 1 - k)
            at = within(count - 1, length)
            last = a[*row, at if sorter is None else sorter[*row, at]]
            precedes = ~_is_less(wanted, last) if after_equal else _is_less(last, wanted)
            return jl.where((count <= length) & precedes, count, passed)

        found: Scalar = jl.fold(steps, 0, bisect)
        return found

    return jl.compute(values.shape, process, dtype)


def _as_values(v: Operand, edges: jl.DType) -> Value:
    """A number is rounded to the type of float edges, as in any comparison, and else is exact."""
    if isinstance(v, Value):
        return v
    is_fractional = jl.is_float(jl.as_value(v).dtype)
    return full((), v, edges if jl.is_float(edges) else "float64" if is_fractional else None)


def _check_search(a: Value, values: Value, sorter: Value | None) -> None:
    if not a.ndim:
        raise ShapeError("the sorted tensor needs an axis to search along, but it has none")
    if a.ndim > 1 and (values.ndim != a.ndim or values.shape[:-1] != a.shape[:-1]):
        raise ShapeError(
            f"sorted rows {a.shape} need values with the same leading axes, not {values.shape}"
        )
    if sorter is not None and not jl.is_integer(sorter.dtype):
        raise DTypeError(f"the sorter must hold integers, not {sorter.dtype}")
    if sorter is not None and (sorter.ndim != a.ndim or sorter.shape != a.shape):
        raise ShapeError(f"the sorter needs the shape {a.shape}, not {sorter.shape}")


def _bit_length(size: int) -> int:
    """`size.bit_length()`, with no guard on a symbolic size."""
    if type(size) is int:
        return size.bit_length()
    return sum(jl.minimum(size // 2**bit, 1) for bit in range(_SIZE_BITS))


def _is_less(x: Scalar, y: Scalar) -> Scalar:
    """`x < y` in the order of `sort`."""
    if jl.is_float(x.dtype) != jl.is_float(y.dtype):  # a narrower float would round the integer
        x, y = jl.cast(x, "float64"), jl.cast(y, "float64")
    return (x < y) | (jl.isnan(y) & ~jl.isnan(x)) if jl.is_float(x.dtype) else x < y


@jl.define
def bincount(x: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    """How often each integer from zero up occurs in the vector `x`, or the sum of its `weights`.

    The result has `max(x) + 1` elements, and at least `minlength`. That is read back, so it is a
    graph break; `segment_sum` takes a fixed length instead.
    """
    if x.ndim != 1:
        raise ShapeError(f"bincount takes a vector, not the shape {x.shape}")
    if jl.is_float(x.dtype) and x.size != 0:
        raise DTypeError(f"bincount counts integers, not {x.dtype}")
    if weights is not None and (weights.ndim != 1 or weights.shape != x.shape):
        raise ShapeError(f"the weights need the shape {x.shape}, not {weights.shape}")
    if minlength < 0:
        raise ArgumentError(f"minlength must be at least 0, not {minlength}")
    bins, length = jl.cast(x, "int64"), minlength
    terms = full(x.shape, 1) if weights is None else weights
    if x.size != 0:
        needed = jl.maximum(reductions.amax(bins) + 1, minlength)
        length, least = jl.known(stack([needed, jl.minimum(reductions.amin(bins), 0)]))
        if least < 0:
            raise ArgumentError(f"bincount takes no negative numbers, but got {least}")
    zeros = full(length, 0, terms.dtype if jl.is_float(terms.dtype) else "int64")
    return jl.scatter(zeros, x.shape, lambda i: (bins[i], terms[i]))
