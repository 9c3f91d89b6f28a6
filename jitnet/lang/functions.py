"""The functions of `math`, and a few more. Each takes scalars, or whole values elementwise."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol, overload

import numpy as np
from numpy.typing import DTypeLike

from jitnet.compiler.dtypes import is_float
from jitnet.lang.scalars import Scalar, as_scalar, convert, operate, reinterpret
from jitnet.lang.tracing import mistake
from jitnet.lang.values import Operand, Value, lifted


class Unary(Protocol):
    """A function of one scalar or value."""

    @overload
    def __call__(self, x: Value, /) -> Value: ...
    @overload
    def __call__(self, x: Scalar | float, /) -> Scalar: ...


class Binary(Protocol):
    """A function of two scalars or values."""

    @overload
    def __call__(self, x: Scalar | float, y: Scalar | float, /) -> Scalar: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, x: Operand, y: Operand, /) -> Value: ...


class Ternary(Protocol):
    """A function of three scalars or values."""

    @overload
    def __call__(self, x: Scalar | float, y: Scalar | float, z: Scalar | float, /) -> Scalar: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, x: Operand, y: Operand, z: Operand, /) -> Value: ...


class Conversion(Protocol):
    """A change of element type."""

    @overload
    def __call__(self, value: Value, dtype: DTypeLike) -> Value: ...
    @overload
    def __call__(self, value: Scalar | float, dtype: DTypeLike) -> Scalar: ...


def _formula(function: Callable[..., Any]) -> Any:
    return lambda *operands: lifted(lambda *xs: function(*map(as_scalar, xs)), *operands)


def _row(op: str, count: int = 1) -> Any:
    def applied(*scalars: Scalar) -> Scalar:
        if len(scalars) != count:
            raise mistake(f"jl.{op} takes {count} operand{'s' * (count > 1)}, not {len(scalars)}")
        return operate(op, *scalars)

    return _formula(applied)


def _rounding(op: str) -> Any:
    return _formula(lambda x: operate(op, x) if is_float(x.dtype) else x)


cast: Conversion = lambda value, dtype: lifted(lambda x: convert(x, dtype), value)  # noqa: E731
bitcast: Conversion = lambda value, dtype: lifted(lambda x: reinterpret(x, dtype), value)  # noqa: E731

where: Ternary = _row("where", 3)
fma: Ternary = _row("fma", 3)
minimum: Binary = _row("minimum", 2)
maximum: Binary = _row("maximum", 2)
pow: Binary = _row("pow", 2)
fmod: Binary = _row("fmod", 2)
truncdiv: Binary = _row("truncdiv", 2)
atan2: Binary = _row("atan2", 2)
hypot: Binary = _row("hypot", 2)
copysign: Binary = _row("copysign", 2)
nextafter: Binary = _row("nextafter", 2)
stop_gradient: Unary = _row("stop_gradient")
abs: Unary = _row("abs")
sqrt: Unary = _row("sqrt")
cbrt: Unary = _row("cbrt")
exp: Unary = _row("exp")
exp2: Unary = _row("exp2")
expm1: Unary = _row("expm1")
log: Unary = _row("log")
log2: Unary = _row("log2")
log10: Unary = _row("log10")
log1p: Unary = _row("log1p")
sin: Unary = _row("sin")
cos: Unary = _row("cos")
tan: Unary = _row("tan")
asin: Unary = _row("asin")
acos: Unary = _row("acos")
atan: Unary = _row("atan")
sinh: Unary = _row("sinh")
cosh: Unary = _row("cosh")
tanh: Unary = _row("tanh")
asinh: Unary = _row("asinh")
acosh: Unary = _row("acosh")
atanh: Unary = _row("atanh")
erf: Unary = _row("erf")
erfc: Unary = _row("erfc")
gamma: Unary = _row("gamma")
lgamma: Unary = _row("lgamma")
floor: Unary = _rounding("floor")
ceil: Unary = _rounding("ceil")
trunc: Unary = _rounding("trunc")
round: Unary = _rounding("round")

clip: Ternary = _formula(lambda x, low, high: minimum(maximum(x, low), high))
ldexp: Binary = _formula(lambda x, n: x * 1.0 * exp2(cast(n, (x * 1.0).dtype)))
fabs: Unary = _formula(lambda x: abs(x * 1.0))
rsqrt: Unary = _formula(lambda x: 1 / sqrt(x))
sigmoid: Unary = _formula(lambda x: 1 / (1 + exp(x * -1.0)))
degrees: Unary = _formula(lambda x: x * (180 / math.pi))
radians: Unary = _formula(lambda x: x * (math.pi / 180))
isnan: Unary = _formula(lambda x: operate("ne", x, x))
isinf: Unary = _formula(lambda x: abs(x * 1.0) == math.inf)
isfinite: Unary = _formula(lambda x: abs(x * 1.0) < math.inf)
sign: Unary = _formula(lambda x: where(x > 0, 1, where(x < 0, convert(-1, x.dtype), x)))


def random(key: Any, *index: Any) -> Scalar:
    """A float32 drawn uniformly from [0, 1): a pure function of an integer key and an index."""
    state = _mixed(convert(key, np.uint64))
    for i in index:
        state = _mixed(state + convert(i, np.uint64) * 0x9E3779B97F4A7C15)
    return convert(convert(state >> 40, np.int32), np.float32) * 2.0**-24


def _mixed(bits: Scalar) -> Scalar:
    """One step of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = bits + 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
