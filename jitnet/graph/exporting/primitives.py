"""The table of scalar primitives in ONNX: each is one node, or a formula of several."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT64, INT32, DType, is_float, is_integer, limits
from jitnet.graph.exporting.builder import Inexpressible, OnnxValue, compute_type, signed_type

_UINT64: DType = np.dtype("uint64")
_WITHOUT_FLOAT64 = {
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("erf", "erfc"),
}
"""onnxruntime has the nodes of these in float32 alone."""


def _node(op: str) -> Callable[..., OnnxValue]:
    return lambda x, *others: x.apply(op, *others)


def _guarded(divide: Callable[..., OnnxValue]) -> Callable[..., OnnxValue]:
    """Makes an integer division give zero for a zero divisor, where a runtime would trap."""

    def guarded(a: OnnxValue, b: OnnxValue) -> OnnxValue:
        if b.name in b.graph.arrays and b.graph.arrays[b.name].all():
            return divide(a, b)
        return b.equals(0).select(0, divide(a, b.equals(0).select(1, b)))

    return guarded


def _int_floordiv(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    exact = a / b
    return exact - (~(exact * b).equals(a) & ((a < 0) ^ (b < 0))).cast(a.dtype)


def _fmod(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if is_float(a.dtype):
        return a.apply("Mod", b, fmod=1)
    return _guarded(lambda a, b: a - a / b * b)(a, b)


def _floor_is_lower(remainder: OnnxValue, divisor: OnnxValue) -> OnnxValue:
    """Where a truncated division, which left `remainder`, has rounded up."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


def _mod(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if not is_float(a.dtype):
        return _guarded(_node("Mod"))(a, b)
    remainder = _fmod(a, b)
    return _copysign(_floor_is_lower(remainder, b).select(remainder + b, remainder), b)


def _floordiv(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if not is_float(a.dtype):
        return _guarded(_int_floordiv)(a, b)
    remainder = _fmod(a, b)
    floor = ((a - remainder) / b).apply("Round") - _floor_is_lower(remainder, b).cast(a.dtype)
    return b.equals(0).select(a / b, _copysign(floor, a / b))


def _power(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    wide = signed_type(a.dtype)
    return a.cast(wide).apply("Pow", b.cast(wide)).cast(a.dtype)


def _shift(x: OnnxValue, count: OnnxValue, direction: str) -> OnnxValue:
    """BitShift takes only unsigned types, and is undefined for a count past their width."""
    bits, count = x.cast(_UINT64), count.cast(_UINT64)
    shifted = bits.apply("BitShift", count.apply("Min", 63), direction=direction)
    return (shifted * (count < 8 * x.dtype.itemsize).cast(_UINT64)).cast(x.dtype)


def _shift_right(x: OnnxValue, count: OnnxValue) -> OnnxValue:
    if x.dtype.kind == "u":
        return _shift(x, count, "RIGHT")
    sign = -(x < 0).cast(x.dtype)
    return _shift(x ^ sign, count, "RIGHT") ^ sign


def _has_sign(x: OnnxValue) -> OnnxValue:
    return (x < 0) | (x.like(1) / x < 0)  # the second finds -0.0


def _copysign(x: OnnxValue, sign: OnnxValue) -> OnnxValue:
    return abs(x) * _has_sign(sign).select(x.like(-1), 1)


def _expm1(x: OnnxValue) -> OnnxValue:
    power = x.apply("Exp")
    return (abs(x) < 0.5).select((x * 0.5).apply("Tanh") * (power + 1), power - 1)


def _log1p(x: OnnxValue) -> OnnxValue:
    """`x / (rounded - 1)` corrects for the rounding of `1 + x`."""
    rounded = x + 1
    exact = rounded.equals(1) | x.equals(math.inf)
    return exact.select(x, rounded.apply("Log") * (x / (rounded - 1)))


def _hypot(a: OnnxValue, b: OnnxValue) -> OnnxValue:
    large, small = abs(a).apply("Max", abs(b)), abs(a).apply("Min", abs(b))
    ratio = large.equals(small).select(1, small / large)
    infinite = abs(a).equals(math.inf) | abs(b).equals(math.inf)  # even beside a NaN
    return infinite.select(math.inf, large * (ratio * ratio + 1).apply("Sqrt"))


def _atan2(y: OnnxValue, x: OnnxValue) -> OnnxValue:
    slope = abs(y).equals(abs(x)).select((~y.equals(0)).cast(y.dtype), abs(y / x))
    angle = slope.apply("Atan")
    return _copysign(_has_sign(x).select(x.like(math.pi) - angle, angle), y)


def _erfc(x: OnnxValue) -> OnnxValue:
    """`1 - erf` cancels in the tail, so that uses the even part of Laplace's continued fraction."""
    far = x.cast(FLOAT64).apply("Min", 30)  # the result is zero by then
    square = far * far
    fraction = square + 24.5
    for k in range(12, 0, -1):
        fraction = square + (2 * k - 1.5) - far.like(k * (k - 0.5)) / fraction
    tail = (-square).apply("Exp") * far / (fraction * math.sqrt(math.pi))
    return (x >= 1.25).select(tail.cast(x.dtype), x.like(1) - x.apply("Erf"))


def convert(x: OnnxValue, dtype: DType) -> OnnxValue:
    """`jl.cast`. A float saturates, with NaN as zero, where ONNX leaves Cast undefined."""
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.cast(dtype)
    x, wide = x.cast(compute_type(x.dtype)), dtype if dtype.itemsize >= 4 else INT32
    low, high = limits(wide)
    above = x >= high + 1.0
    inside = (x.equals(x) & ~above).select(x, 0).apply("Max", low)
    return above.select(high, inside.cast(wide)).cast(dtype)


_SAME_NAME = (
    *("add", "sub", "mul", "div", "abs", "floor", "ceil", "round", "sqrt", "exp", "log", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh"),
)

TRANSLATIONS: dict[str, Callable[..., OnnxValue]] = {
    **{name: _node(name.capitalize()) for name in _SAME_NAME},
    "fma": lambda a, b, c: a * b + c,
    "floordiv": _floordiv,
    "mod": _mod,
    "truncdiv": _guarded(OnnxValue.__truediv__),
    "fmod": _fmod,
    "pow": _power,
    "neg": OnnxValue.__neg__,
    "minimum": _node("Min"),
    "maximum": _node("Max"),
    "lt": OnnxValue.__lt__,
    "le": OnnxValue.__le__,
    "eq": OnnxValue.equals,
    "ne": lambda a, b: ~a.equals(b),
    "and": OnnxValue.__and__,
    "or": OnnxValue.__or__,
    "xor": OnnxValue.__xor__,
    "not": OnnxValue.__invert__,
    "shl": lambda x, count: _shift(x, count, "LEFT"),
    "shr": _shift_right,
    "where": OnnxValue.select,
    "stop_gradient": lambda x: x,
    "mul_no_nan": lambda a, b: a.equals(0).select(0, a * b),
    "sigmoid": lambda x: x.like(1) / ((-x).apply("Exp") + 1),
    "trunc": lambda x: (x < 0).select(x.apply("Ceil"), x.apply("Floor")),
    "copysign": _copysign,
    "exp2": lambda x: x.like(2).apply("Pow", x),
    "expm1": _expm1,
    "log2": lambda x: x.apply("Log") / math.log(2),
    "log10": lambda x: x.apply("Log") / math.log(10),
    "log1p": _log1p,
    "cbrt": lambda x: _copysign(abs(x).apply("Pow", 1 / 3), x),
    "hypot": _hypot,
    "atan2": _atan2,
    "erfc": _erfc,
    "index_div": _guarded(lambda a, b: (a - a.apply("Mod", b)) / b),
    "index_mod": _guarded(_node("Mod")),
    "nonnegative": lambda x: x >= 0,
}


def apply_primitive(op: str, operands: list[OnnxValue], dtype: DType) -> OnnxValue:
    """Applies a primitive to tensors that broadcast together, with a result of `dtype`."""
    if op == "cast":
        return convert(operands[0], dtype)
    if op not in TRANSLATIONS:
        raise Inexpressible(f"ONNX has no node for jl.{op}")
    if dtype == FLOAT64 and op in _WITHOUT_FLOAT64:
        raise Inexpressible(f"onnxruntime has no jl.{op} in float64; compute it in float32")
    return TRANSLATIONS[op](*operands)
