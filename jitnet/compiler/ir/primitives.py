"""The table of scalar primitives: each one's type rule, numpy implementation and derivative.

All operands of a primitive have one type, apart from the condition of `where`. No primitive traps:
integer division by zero gives zero, and integers wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import (
    FLOAT32,
    INT32,
    Array,
    DType,
    arithmetic_type,
    is_float,
    is_half,
    is_integer,
    limits,
)


class Accepts(Enum):
    """Which types a primitive takes. Its result has that type too, unless it is a predicate."""

    ANY = "any type"
    NUMBER = "integers or floats"
    FLOAT = "floats"
    BITS = "integers or booleans"
    INTEGER = "integers"


@dataclass(frozen=True)
class Primitive:
    """One scalar operation."""

    accepts: Accepts
    impl: Callable[..., Any]
    derivative: Callable[..., tuple[Any, ...]] | None = None
    """Maps the result and the operands, as `autodiff.scalar.Formula`s, to each operand's partial:
    a formula, a number, a condition (1 where true), or None. No derivative means zero."""
    predicate: bool = False
    costly: bool = False
    """Whether the result is worth materializing rather than recomputing."""


def convert(value: Array, dtype: DType) -> Array:
    """The numpy implementation of `cast`.

    Float to integer truncates and saturates, with NaN as zero; integers of under 32 bits then wrap,
    as they do in C. Low-precision floats convert through float32.
    """
    value = value.astype(FLOAT32 if is_half(dtype) else arithmetic_type(value.dtype), copy=False)
    if not (is_float(value.dtype) and is_integer(dtype)):
        return value.astype(dtype)
    wide = dtype if dtype.itemsize >= 4 else INT32
    low, high = limits(wide)
    inside = np.where((value > low) & (value < high + 1.0), value, 0).astype(wide)
    ends = np.where(value > 0, wide.type(high), wide.type(low))
    return np.where((value <= low) | (value >= high + 1.0), ends, inside).astype(dtype)


def _truncdiv(left: Array, right: Array) -> Any:
    return np.floor_divide(left - np.fmod(left, right), right)


def _fma(left: Array, right: Array, addend: Array) -> Any:
    wide = np.float64 if left.dtype == FLOAT32 else np.longdouble
    return (left.astype(wide) * right + addend).astype(left.dtype)


def _gamma_at_pole(x: float) -> float:
    return math.nan if x <= -1 else math.copysign(math.inf, x)


def _power(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0).astype(base.dtype)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _from_math(function: Callable[[float], float], pole: Callable[[float], float] = float) -> Any:
    """Vectorize a `math` function that numpy lacks. `pole` gives C's result where it raises."""

    def one(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return pole(x)

    each = np.frompyfunc(one, 1, 1)
    return lambda x: np.asarray(each(x), np.float64).astype(x.dtype)


def _costly(impl: Callable[..., Any], derivative: Callable[..., Any]) -> Primitive:
    return Primitive(Accepts.FLOAT, impl, derivative, costly=True)


def _min_max_partials(y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    """Ties split the gradient equally, unless one is a constant, which takes all: relu'(0) = 0."""
    if a.is_constant or b.is_constant:
        return y.ne(b), y.ne(a)
    half = y.number(0.5)
    return tuple(a.eq(b).where(half, y.eq(x).where(2 * half, 0)) for x in (a, b))


def _pow_partials(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Both are zero at 0 ** 0, as in PyTorch."""
    return b.mul_no_nan(a.pow(b - 1)), y.mul_no_nan((a.eq(0) & b.eq(0)).where(0, a.log()))


def _sign(x: Any) -> Any:
    return x.eq(0).where(0, x.number(1).copysign(x))


def _hypot_partials(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Zero at the origin, like the derivative of `abs`."""
    return y.eq(0).where(0, a / y), y.eq(0).where(0, b / y)


def _atan2_partials(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Zero at the origin. Dividing twice by the radius avoids squares that under- or overflow."""
    radius = a.hypot(b)
    return radius.eq(0).where(0, b / radius / radius), radius.eq(0).where(0, -a / radius / radius)


def _sigmoid_partial(y: Any, x: Any) -> tuple[Any]:
    """`y * (1 - y)`, written so that it neither cancels nor overflows in either tail."""
    return (y * (x > 0).where(y * (x * -1).exp(), 1 - y),)


def _digamma(x: Any) -> Any:
    """By reflection, ten steps of the recurrence, and the asymptotic series."""
    z = (x < 0.5).where(1 - x, x)
    far, inverse = z + 10, 1 / ((z + 10) * (z + 10))
    series = inverse * (1 / 12 - inverse * (1 / 120 - inverse * (1 / 252 - inverse / 240)))
    value = far.log() - 0.5 / far - series - sum(1 / (z + n) for n in range(10))
    return (x < 0.5).where(value - math.pi / (x * math.pi).tan(), value)


_GAUSSIAN = 2 / math.sqrt(math.pi)
_GAMMA = _from_math(math.gamma, _gamma_at_pole)

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(Accepts.NUMBER, np.add, lambda y, a, b: (1, 1)),
    "sub": Primitive(Accepts.NUMBER, np.subtract, lambda y, a, b: (1, -1)),
    "mul": Primitive(Accepts.NUMBER, np.multiply, lambda y, a, b: (b, a)),
    "div": Primitive(Accepts.FLOAT, np.divide, lambda y, a, b: (1 / b, -y * (1 / b))),
    "fma": Primitive(Accepts.FLOAT, _fma, lambda y, a, b, c: (b, a, 1)),
    "floordiv": Primitive(Accepts.NUMBER, np.floor_divide),
    "mod": Primitive(Accepts.NUMBER, np.remainder, lambda y, a, b: (1, -a.floordiv(b))),
    "truncdiv": Primitive(Accepts.INTEGER, _truncdiv),
    "fmod": Primitive(Accepts.NUMBER, np.fmod, lambda y, a, b: (1, -(a / b).trunc())),
    "pow": Primitive(Accepts.NUMBER, _power, _pow_partials, costly=True),
    "neg": Primitive(Accepts.NUMBER, np.negative, lambda y, x: (-1,)),
    "abs": Primitive(Accepts.ANY, np.abs, lambda y, x: (_sign(x),)),
    "minimum": Primitive(Accepts.ANY, np.minimum, _min_max_partials),
    "maximum": Primitive(Accepts.ANY, np.maximum, _min_max_partials),
    "lt": Primitive(Accepts.ANY, np.less, predicate=True),
    "le": Primitive(Accepts.ANY, np.less_equal, predicate=True),
    "eq": Primitive(Accepts.ANY, np.equal, predicate=True),
    "ne": Primitive(Accepts.ANY, np.not_equal, predicate=True),
    "and": Primitive(Accepts.BITS, np.bitwise_and),
    "or": Primitive(Accepts.BITS, np.bitwise_or),
    "xor": Primitive(Accepts.BITS, np.bitwise_xor),
    "not": Primitive(Accepts.BITS, np.invert),
    "shl": Primitive(Accepts.INTEGER, np.left_shift),
    "shr": Primitive(Accepts.INTEGER, np.right_shift),
    "where": Primitive(Accepts.ANY, np.where, lambda y, c, a, b: (None, c, ~c)),
    "floor": Primitive(Accepts.FLOAT, np.floor),
    "ceil": Primitive(Accepts.FLOAT, np.ceil),
    "trunc": Primitive(Accepts.FLOAT, np.trunc),
    "round": Primitive(Accepts.FLOAT, np.rint),
    "sqrt": Primitive(Accepts.FLOAT, np.sqrt, lambda y, x: (0.5 / y,)),
    "copysign": Primitive(Accepts.FLOAT, np.copysign, lambda y, a, b: (_sign(a) * _sign(y),)),
    "nextafter": Primitive(Accepts.FLOAT, np.nextafter, lambda y, a, b: (1,)),
    "exp": _costly(np.exp, lambda y, x: (y,)),
    "exp2": _costly(np.exp2, lambda y, x: (y * math.log(2),)),
    "expm1": _costly(np.expm1, lambda y, x: (x.exp(),)),
    "log": _costly(np.log, lambda y, x: (1 / x,)),
    "log2": _costly(np.log2, lambda y, x: (1 / (x * math.log(2)),)),
    "log10": _costly(np.log10, lambda y, x: (1 / (x * math.log(10)),)),
    "log1p": _costly(np.log1p, lambda y, x: (1 / (1 + x),)),
    "cbrt": _costly(np.cbrt, lambda y, x: (1 / (3 * y * y),)),
    "hypot": _costly(np.hypot, _hypot_partials),
    "sin": _costly(np.sin, lambda y, x: (x.cos(),)),
    "cos": _costly(np.cos, lambda y, x: (-x.sin(),)),
    "tan": _costly(np.tan, lambda y, x: (1 + y * y,)),
    "asin": _costly(np.asin, lambda y, x: (1 / (1 - x * x).sqrt(),)),
    "acos": _costly(np.acos, lambda y, x: (-1 / (1 - x * x).sqrt(),)),
    "atan": _costly(np.atan, lambda y, x: (1 / (1 + x * x),)),
    "atan2": _costly(np.atan2, _atan2_partials),
    "sinh": _costly(np.sinh, lambda y, x: (x.cosh(),)),
    "cosh": _costly(np.cosh, lambda y, x: (x.sinh(),)),
    "tanh": _costly(np.tanh, lambda y, x: (1 - y * y,)),
    "asinh": _costly(np.asinh, lambda y, x: (1 / x.hypot(1),)),
    "acosh": _costly(np.acosh, lambda y, x: (1 / (x * x - 1).sqrt(),)),
    "atanh": _costly(np.atanh, lambda y, x: (1 / (1 - x * x),)),
    "erf": _costly(_from_math(math.erf), lambda y, x: (_GAUSSIAN * (-x * x).exp(),)),
    "erfc": _costly(_from_math(math.erfc), lambda y, x: (-_GAUSSIAN * (-x * x).exp(),)),
    "lgamma": _costly(_from_math(math.lgamma, lambda _: math.inf), lambda y, x: (_digamma(x),)),
    "gamma": _costly(_GAMMA, lambda y, x: (y * _digamma(x),)),
    # These exist for their derivatives. Canonicalization expands them, by `build.EXPANSIONS`.
    "stop_gradient": Primitive(Accepts.ANY, np.asarray),
    "straight_through": Primitive(Accepts.ANY, lambda a, b: a, lambda y, a, b: (None, 1)),
    "sigmoid": _costly(lambda x: 1 / (1 + np.exp(-x)), _sigmoid_partial),
    # Its VJP must see the cotangent, and so is in `autodiff.scalar`.
    "mul_no_nan": Primitive(Accepts.FLOAT, lambda a, b: np.where(a != 0, a * b, 0)),
    # These two take their result type from the expression. `autodiff.scalar` has the VJP of cast.
    "cast": Primitive(Accepts.ANY, convert),
    "bitcast": Primitive(Accepts.ANY, lambda value, dtype: value.view(dtype)),
    # These three belong to `symbolic.index`. Unlike floordiv and mod, the divisor is positive.
    "index_div": Primitive(Accepts.INTEGER, np.floor_divide),
    "index_mod": Primitive(Accepts.INTEGER, np.remainder),
    "nonnegative": Primitive(Accepts.INTEGER, lambda value: value >= 0, predicate=True),
}


def calculate(op: str, operands: list[Array], dtype: DType) -> Array:
    """Evaluate the primitive `op` in numpy."""
    extra = (dtype,) if op in ("cast", "bitcast") else ()
    with np.errstate(all="ignore"):
        return np.asarray(PRIMITIVES[op].impl(*operands, *extra), dtype)


def identity(op: str, dtype: DType) -> float:
    """The identity element of a reduction by `op`."""
    low, high = limits(dtype)
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high}[op]
