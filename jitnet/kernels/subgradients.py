"""Functions with non-differentiable points, each with the subgradient that PyTorch uses.

Each is a `jl.straight_through`, so the forward pass computes only the plain formula.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jitnet.lang as jl
from jitnet.lang import Operand, Scalar, Value

T = TypeVar("T", Scalar, Value)

_NO_TAP = 2**31 - 1


def _each(formula: Callable[..., Scalar], x: T, *others: Operand) -> T:
    if isinstance(x, Value):
        return jl.elementwise(formula, x, *others)
    return formula(x, *others)


def _with_derivatives(value: Any, surrogate: Callable[[], Any]) -> Any:
    return jl.straight_through(value, surrogate()) if jl.is_float(value.dtype) else value


def clamp(x: T, low: Operand | None = None, high: Operand | None = None) -> T:
    """Clamp `x` to optional bounds. Where `x` equals a bound, `x` gets the gradient."""
    x = x if low is None else _each(_at_least, x, low)
    return x if high is None else _each(_at_most, x, high)


def _at_least(x: Scalar, low: Scalar) -> Any:
    return _with_derivatives(jl.maximum(x, low), lambda: jl.where(x < low, low, x))


def _at_most(x: Scalar, high: Scalar) -> Any:
    return _with_derivatives(jl.minimum(x, high), lambda: jl.where(x > high, high, x))


def maximum(a: Scalar, b: Scalar) -> Any:
    """The maximum. At a tie each operand gets half the gradient, even if one is a constant."""
    return _with_derivatives(jl.maximum(a, b), lambda: _chosen(a < b, a, b))


def minimum(a: Scalar, b: Scalar) -> Any:
    """The minimum, with ties as in `maximum`."""
    return _with_derivatives(jl.minimum(a, b), lambda: _chosen(a > b, a, b))


def _chosen(takes_b: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return jl.where(a == b, (a + b) * 0.5, jl.where(takes_b, b, a))


def absolute_power(x: Any, p: float) -> Any:
    """`|x| ** p`. An even power is smooth at zero; any other gets a zero gradient there."""
    if p % 2 == 0:
        return x**p
    return abs(x) ** p if p >= 1 else jl.where(x == 0, 0, abs(x) ** p)


def root(total: T, p: float = 2) -> T:
    """`total ** (1 / p)`, the last step of a p-norm, with a zero gradient at zero."""

    def formula(total: Scalar) -> Scalar:
        value = jl.sqrt(total) if p == 2 else total ** (1 / p)
        return jl.straight_through(value, jl.where(total == 0, 0, value))

    return total if p == 1 else _each(formula, total)


class Tap(NamedTuple):
    """One element of a pooling window."""

    number: Scalar
    """Increases in row-major order."""
    is_inside: Scalar | bool
    """False in the padding."""
    element: Scalar


def first_maxima(shape: jl.Shape, window: Callable[..., Iterator[Tap]], dtype: jl.DType) -> Value:
    """The maximum of `window(*index)` at each index. The first tied tap gets the gradient."""
    greatest = jl.compute(shape, lambda *i: jl.max(tap.element for tap in window(*i)), dtype)
    if not jl.is_float(dtype):
        return greatest

    def candidate(tap: Tap, peak: Scalar) -> Scalar:
        found = ((tap.element == peak) | jl.isnan(tap.element)) & tap.is_inside
        return jl.where(found, jl.cast(tap.number, "int32"), _NO_TAP)

    first = jl.compute(shape, lambda *i: jl.min(candidate(tap, greatest[i]) for tap in window(*i)))

    def selected(*i: Scalar) -> Scalar:
        # A masked sum instead of an indexed load makes the gradient a gather, not a scatter.
        return jl.sum(
            jl.where(jl.cast(tap.number, "int32") == first[i], tap.element, 0) for tap in window(*i)
        )

    return jl.straight_through(greatest, jl.compute(shape, selected, dtype))
