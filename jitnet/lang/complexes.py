"""Planar complex numbers: pairs of real tensors. No IR node has a complex type."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import Array, DType, complex_type
from jitnet.errors import DTypeError
from jitnet.lang import functions as real
from jitnet.lang.operators import Operators
from jitnet.lang.traced import Traced
from jitnet.lang.values import Shape
from jitnet.utils import pytree

_MAX_UNROLLED_POWER = 4  # an integer power up to this one is multiplied out


class PlanarComplex(pytree.CustomNode):
    """A complex tensor held as its real and imaginary parts, of one shape and type."""

    __slots__ = ()
    real: Any
    imag: Any

    def _leaves(self) -> tuple[Callable[[list[Any]], Any], Sequence[Any]]:
        return _from_leaves, (self.real, self.imag)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return tuple(self.real.shape)

    @property
    def dtype(self) -> DType:
        """complex64 or complex128."""
        return complex_type(self.real.dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Complex(PlanarComplex, Operators):
    """A traced complex value or scalar. Operators work as on its parts, and `z[i]` reads both."""

    real: Any
    imag: Any

    @classmethod
    def of(cls, x: Any) -> Complex:
        """`x`, which may be real."""
        return cls(x.real, x.imag) if isinstance(x, PlanarComplex | complex) else cls(x, 0.0)

    def __getitem__(self, position: Any) -> Complex:
        return self.map(lambda part: part[position])

    def map(self, function: Callable[[Any], Any]) -> Complex:
        """`function` of each part."""
        return Complex(function(self.real), function(self.imag))

    def conj(self) -> Complex:
        """The conjugate."""
        return Complex(self.real, -self.imag)

    def exp(self) -> Complex:
        """The exponential."""
        return _mul(Complex(real.cos(self.imag), real.sin(self.imag)), real.exp(self.real))

    def log(self) -> Complex:
        """The principal logarithm."""
        return Complex(real.log(_modulus(self)), real.atan2(self.imag, self.real))

    def sqrt(self) -> Complex:
        """The principal square root. The lesser part comes by division, where it cannot cancel."""
        # No `abs` of a part appears: its derivative is zero on the axes, where the root is smooth.
        left = self.real < 0
        greater = real.sqrt(_modulus(self) / 2 + real.where(left, -self.real, self.real) / 2)
        lesser = real.where(greater == 0, self.imag * 0, self.imag / (2 * greater))
        side = real.copysign(1, self.imag)
        return Complex(
            real.where(left, lesser * side, greater), real.where(left, greater * side, lesser)
        )

    def _operate(self, op: str, *operands: Any) -> Any:
        if op not in OPERATORS:
            raise DTypeError(f"{op} does not take complex numbers")
        return OPERATORS[op](*operands)


Traced._to_complex = Complex.of


@functools.singledispatch
def as_complex(first: Any, second: Any) -> Any:
    """Join two parts: traced values into a `Complex`, arrays or tensors into their own kind."""
    return Complex(first, second)


@as_complex.register(np.ndarray)
def _complex_array(first: Array, second: Array) -> Array:
    array = np.empty(first.shape, complex_type(first.dtype))
    array.real, array.imag = first, second
    return array


def _from_leaves(parts: list[Any]) -> Any:
    return as_complex(*parts)


def _is_real(x: Any) -> bool:
    return not isinstance(x, PlanarComplex | complex)


def _is_zero(z: Complex) -> Any:
    return (z.real == 0) & (z.imag == 0)


def _coerced(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: formula(*map(Complex.of, operands))


def _mul(a: Any, b: Any) -> Complex:
    if _is_real(a) or _is_real(b):
        factor, z = (a, b) if _is_real(a) else (b, a)
        return Complex.of(z).map(lambda part: part * factor)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _div(a: Any, b: Any) -> Complex:
    if _is_real(b):
        return Complex.of(a).map(lambda part: part / b)
    # Dividing by the greater part first keeps the squares from overflowing.
    scale = real.stop_gradient(real.maximum(abs(b.real), abs(b.imag)))
    unit = _div(b, scale)
    scaled = _div(_mul(a, unit.conj()), unit.real**2 + unit.imag**2)
    return _div(_where(scale == 0, Complex.of(a), scaled), scale)


def _modulus(z: Complex) -> Any:
    return real.hypot(z.real, z.imag)


def _power(base: Any, exponent: Any) -> Complex:
    if isinstance(exponent, int | float) and abs(exponent) in range(1, _MAX_UNROLLED_POWER + 1):
        power = functools.reduce(_mul, [base] * int(abs(exponent)))
        return Complex.of(power) if exponent > 0 else _div(1, power)
    z, w = Complex.of(base), Complex.of(exponent)
    power, of_zero = _mul(z.log(), w).exp(), _is_zero(z)
    at_zero = Complex(real.where(_is_zero(w), 1, real.where(w.real > 0, 0, math.nan)), 0)
    for count in range(1, _MAX_UNROLLED_POWER + 1):  # also zero, but their derivatives are not
        at_zero = _where((w.real == count) & (w.imag == 0), _power(z, count), at_zero)
    return _where(of_zero, at_zero, power)


def _where(condition: Any, a: Complex, b: Complex) -> Complex:
    return Complex(real.where(condition, a.real, b.real), real.where(condition, a.imag, b.imag))


OPERATORS: dict[str, Callable[..., Any]] = {
    "add": _coerced(lambda a, b: Complex(a.real + b.real, a.imag + b.imag)),
    "sub": _coerced(lambda a, b: Complex(a.real - b.real, a.imag - b.imag)),
    "eq": _coerced(lambda a, b: (a.real == b.real) & (a.imag == b.imag)),
    "ne": _coerced(lambda a, b: (a.real != b.real) | (a.imag != b.imag)),
    "neg": lambda z: Complex(-z.real, -z.imag),
    "mul": _mul,
    "div": _div,
    "pow": _power,
    "abs": _modulus,
}
"""Python's operators, for operands of which at least one is complex."""
