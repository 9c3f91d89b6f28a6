"""The functions of `math`, and a few more. Each takes scalars, or whole values elementwise."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol, overload

import numpy as np
from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import is_float
from jitnet.lang.naming import named
from jitnet.lang.scalars import Scalar, as_scalar, convert, operate, reinterpret
from jitnet.lang.tracing import trace_error
from jitnet.lang.values import Operand, Value, map_scalars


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


def _formula(name: str, formula: Callable[..., Any], parameters: str = "x", gives: str = "") -> Any:
    """`formula` of scalars as the function `name`, which by default means what `math`'s does."""
    count = len(parameters.split())

    def function(*operands: Any) -> Any:
        if len(operands) != count:
            takes = f"{count} operand{'s' * (count > 1)}"
            raise trace_error(f"jl.{name} takes {takes}, not {len(operands)}")
        return map_scalars(lambda *xs: formula(*map(as_scalar, xs)), *operands)

    summary = f"{gives or f'`math.{name}`'}, for scalars or for each element of whole values."
    return named(function, name, summary, parameters)


def _row(op: str, parameters: str = "x", gives: str = "") -> Any:
    return _formula(op, functools.partial(operate, op), parameters, gives)


def _rounding(op: str, gives: str = "") -> Any:
    return _formula(op, lambda x: operate(op, x) if is_float(x.dtype) else x, gives=gives)


def _conversion(name: str, change: Callable[[Any, DTypeLike], Scalar], summary: str) -> Any:
    return named(lambda value, dtype: map_scalars(lambda x: change(x, dtype), value), name, summary)


cast: Conversion = _conversion("cast", convert, "`value` in the type `dtype`.")
bitcast: Conversion = _conversion("bitcast", reinterpret, "The bits of `value`, read as `dtype`.")

where: Ternary = _row("where", "condition x y", "`x` if `condition` holds and `y` otherwise")
fma: Ternary = _row("fma", "x y z", "`x * y + z`")
minimum: Binary = _row("minimum", "x y", "The lesser, or NaN if either is")
maximum: Binary = _row("maximum", "x y", "The greater, or NaN if either is")
pow: Binary = _row("pow", "x y", "`x ** y`")
fmod: Binary = _row("fmod", "x y")
truncdiv: Binary = _row("truncdiv", "x y", "The quotient of integers, rounded towards zero")
atan2: Binary = _row("atan2", "y x")
hypot: Binary = _row("hypot", "x y")
copysign: Binary = _row("copysign", "x y")
nextafter: Binary = _row("nextafter", "x y")
stop_gradient: Unary = _row("stop_gradient", gives="`x`, with no gradient flowing back through it")
straight_through: Binary = _row("straight_through", "x y", "`x`, with the derivatives of `y`")
abs: Unary = _row("abs", gives="The absolute value")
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
round: Unary = _rounding("round", gives="The nearest whole number, with ties to even")

clip: Ternary = _formula(
    "clip", lambda x, low, high: minimum(maximum(x, low), high), "x low high", "`x` held in a range"
)
ldexp: Binary = _formula("ldexp", lambda x, n: x * 1.0 * exp2(cast(n, (x * 1.0).dtype)), "x n")
fabs: Unary = _formula("fabs", lambda x: abs(x * 1.0))
rsqrt: Unary = _formula("rsqrt", lambda x: 1 / sqrt(x), gives="`1 / sqrt(x)`")
sigmoid: Unary = _row("sigmoid", gives="The logistic function")
degrees: Unary = _formula("degrees", lambda x: x * (180 / math.pi))
radians: Unary = _formula("radians", lambda x: x * (math.pi / 180))
isnan: Unary = _formula("isnan", lambda x: operate("ne", x, x))
isinf: Unary = _formula("isinf", lambda x: abs(x * 1.0) == math.inf)
isfinite: Unary = _formula("isfinite", lambda x: abs(x * 1.0) < math.inf)
sign: Unary = _formula(
    "sign",
    lambda x: where(x > 0, 1, where(x < 0, convert(-1, x.dtype), stop_gradient(x))),
    gives="-1, 0 or 1",
)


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
