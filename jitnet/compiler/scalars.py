"""The scalar operations: one row each, with its type rule and its meaning in numpy.

All operands of an operation have one type, apart from the condition of `where`. No operation
traps: integer division by zero gives zero, and integers wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from jitnet.compiler.dtypes import (
    FLOAT32,
    INT32,
    Array,
    DType,
    is_float,
    is_half,
    is_integer,
    limits,
)


class Rule(Enum):
    """Which types an operation takes. Its result has that type too, unless it is a predicate."""

    ANY = "any type"
    NUMBER = "integers or floats"
    FLOAT = "floats"
    BITS = "integers or booleans"
    INTEGER = "integers"


@dataclass(frozen=True)
class Operation:
    """A row of the table."""

    rule: Rule
    meaning: Callable[..., Any]
    predicate: bool = False
    costly: bool = False
    """Worth storing rather than computing twice."""


def convert(value: Array, dtype: DType) -> Array:
    """The meaning of `cast`.

    A float is truncated and saturates, with NaN as zero; integers narrower than 32 bits then
    wrap, as they do in C. Halves convert through float32.
    """
    if is_half(value.dtype) or is_half(dtype):
        value = value.astype(FLOAT32)
    if not (is_float(value.dtype) and is_integer(dtype)):
        return value.astype(dtype)
    wide = dtype if dtype.itemsize >= 4 else INT32
    low, high = limits(wide)
    inside = np.where((value > low) & (value < high + 1.0), value, 0).astype(wide)
    ends = np.where(value > 0, wide.type(high), wide.type(low))
    return np.where((value <= low) | (value >= high + 1.0), ends, inside).astype(dtype)


def _truncated_quotient(left: Array, right: Array) -> Any:
    return np.floor_divide(left - np.fmod(left, right), right)


def _power(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0).astype(base.dtype)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _from_math(function: Callable[[float], float], pole: Callable[[float], float]) -> Operation:
    """A function that numpy lacks; `pole` gives C's answer where `math` raises."""

    def one(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return pole(x)

    each = np.frompyfunc(one, 1, 1)
    return _costly(lambda x: np.asarray(each(x), np.float64).astype(x.dtype))


def _costly(meaning: Callable[..., Any]) -> Operation:
    return Operation(Rule.FLOAT, meaning, costly=True)


_NUMPY_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "hypot", "sin", "cos"),
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

OPERATIONS: dict[str, Operation] = {
    "add": Operation(Rule.NUMBER, np.add),
    "sub": Operation(Rule.NUMBER, np.subtract),
    "mul": Operation(Rule.NUMBER, np.multiply),
    "div": Operation(Rule.FLOAT, np.divide),
    "fma": Operation(Rule.FLOAT, lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype)),
    "floordiv": Operation(Rule.NUMBER, np.floor_divide),
    "mod": Operation(Rule.NUMBER, np.remainder),
    "truncdiv": Operation(Rule.INTEGER, _truncated_quotient),
    "fmod": Operation(Rule.NUMBER, np.fmod),
    "pow": Operation(Rule.NUMBER, _power, costly=True),
    "neg": Operation(Rule.NUMBER, np.negative),
    "abs": Operation(Rule.ANY, np.abs),
    "minimum": Operation(Rule.ANY, np.minimum),
    "maximum": Operation(Rule.ANY, np.maximum),
    "lt": Operation(Rule.ANY, np.less, predicate=True),
    "le": Operation(Rule.ANY, np.less_equal, predicate=True),
    "eq": Operation(Rule.ANY, np.equal, predicate=True),
    "ne": Operation(Rule.ANY, np.not_equal, predicate=True),
    "and": Operation(Rule.BITS, np.bitwise_and),
    "or": Operation(Rule.BITS, np.bitwise_or),
    "xor": Operation(Rule.BITS, np.bitwise_xor),
    "not": Operation(Rule.BITS, np.invert),
    "shl": Operation(Rule.INTEGER, np.left_shift),
    "shr": Operation(Rule.INTEGER, np.right_shift),
    "where": Operation(Rule.ANY, np.where),
    "stop_gradient": Operation(Rule.ANY, np.asarray),
    "floor": Operation(Rule.FLOAT, np.floor),
    "ceil": Operation(Rule.FLOAT, np.ceil),
    "trunc": Operation(Rule.FLOAT, np.trunc),
    "round": Operation(Rule.FLOAT, np.rint),
    "sqrt": Operation(Rule.FLOAT, np.sqrt),
    "copysign": Operation(Rule.FLOAT, np.copysign),
    "nextafter": Operation(Rule.FLOAT, np.nextafter),
    **{name: _costly(getattr(np, name)) for name in _NUMPY_FUNCTIONS},
    "erf": _from_math(math.erf, float),
    "erfc": _from_math(math.erfc, float),
    "lgamma": _from_math(math.lgamma, lambda _: math.inf),
    "gamma": _from_math(math.gamma, lambda x: math.nan if x < 0 else math.copysign(math.inf, x)),
    # These two take their result type from the expression.
    "cast": Operation(Rule.ANY, convert),
    "bitcast": Operation(Rule.ANY, lambda value, dtype: value.view(dtype)),
    # These three belong to the index algebra, whose divisors are positive.
    "quotient": Operation(Rule.INTEGER, np.floor_divide),
    "residue": Operation(Rule.INTEGER, np.remainder),
    "nonnegative": Operation(Rule.INTEGER, lambda value: value >= 0, predicate=True),
}


def calculate(op: str, operands: list[Array], dtype: DType) -> Array:
    """The result of `op` in numpy."""
    extra = (dtype,) if op in ("cast", "bitcast") else ()
    with np.errstate(all="ignore"):
        return np.asarray(OPERATIONS[op].meaning(*operands, *extra), dtype)


def identity(op: str, dtype: DType) -> float:
    """What a reduction by `op` gives over nothing."""
    low, high = limits(dtype)
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high}[op]
