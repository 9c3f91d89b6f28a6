"""Double-double arithmetic: a number as the sum of two float64s, for about twice the precision."""

from __future__ import annotations

from dataclasses import dataclass

from jitnet.backends.llvm.vectors import Operand, Vector


@dataclass(frozen=True)
class DoubleDouble:
    """The unevaluated sum `high + low`, where `low` is far smaller."""

    high: Vector
    low: Vector

    def plus(self, low: Operand) -> DoubleDouble:
        """Adds a term that is as small as `self.low`."""
        return DoubleDouble(self.high, self.low + low)

    def times(self, high: Operand, low: Operand | None = None) -> DoubleDouble:
        """Multiplies by `high + low`."""
        product = two_product(self.high, self.high.lift(high))
        error = self.low.fma(high, product.low)
        return DoubleDouble(product.high, error if low is None else self.high.fma(low, error))


def fast_two_sum(larger: Vector, smaller: Vector) -> DoubleDouble:
    """The exact sum, if `larger` is zero or has at least the exponent of `smaller`."""
    total = larger + smaller
    return DoubleDouble(total, smaller - (total - larger))


def two_product(left: Vector, right: Vector) -> DoubleDouble:
    """The product and its rounding error. Without FMA, by Dekker's algorithm."""
    product = left * right
    if not left.lacks("fma"):
        return DoubleDouble(product, left.fma(right, -product))
    (a, b), (c, d) = _halves(left), _halves(right)
    return DoubleDouble(product, a * c - product + a * d + b * c + b * d)


def _halves(x: Vector) -> tuple[Vector, Vector]:
    """The leading 26 bits and the rest. Unlike Veltkamp's splitting, a mask cannot overflow."""
    high = (x.bitcast("i64") & -(1 << 27)).bitcast("f64")
    return high, x - high
