"""The functions of `math`, and a few more. Each takes scalars, or tensors elementwise."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import is_float
from jitnet.lang.scalars import Scalar, as_scalar, convert, operate, reinterpret
from jitnet.lang.traced import Traced
from jitnet.lang.tracing import trace_error
from jitnet.lang.values import Operand, Value, map_scalars
from jitnet.utils.pytree import CustomNode

F = TypeVar("F")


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


@functools.cache
def _signature(parameters: str) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_ONLY
    return inspect.Signature([inspect.Parameter(name, kind) for name in parameters.split()])


def named(function: F, name: str, summary: str, parameters: str | None = None) -> F:
    """Label `function` for `help` and pickle. `parameters` names its `*operands`, if any."""
    changed: Any = function
    changed.__name__, changed.__qualname__, changed.__doc__ = name, name, summary
    if parameters is not None:
        changed.__signature__ = _signature(parameters)
    return function


def _formula(name: str, formula: Callable[..., Any], parameters: str = "x", gives: str = "") -> Any:
    """Wrap a `formula` of scalars as `jl.<name>`, documented by `gives` or else as `math`'s."""
    count = len(parameters.split())

    def function(*operands: Any) -> Any:
        if len(operands) != count:
            takes = f"{count} operand{'s' * (count > 1)}"
            raise trace_error(f"jl.{name} takes {takes}, not {len(operands)}")
        return map_scalars(lambda *xs: formula(*map(as_scalar, xs)), *operands)

    summary = f"{gives or f'`math.{name}`'}, for scalars or for each element of tensors."
    return named(function, name, summary, parameters)


def _primitive(op: str, parameters: str = "x", gives: str = "") -> Any:
    return _formula(op, functools.partial(operate, op), parameters, gives)


def _rounding(op: str, gives: str = "") -> Any:
    return _formula(op, lambda x: operate(op, x) if is_float(x.dtype) else x, gives=gives)


def _conversion(name: str, change: Callable[[Any, DTypeLike], Scalar], summary: str) -> Any:
    return named(lambda value, dtype: map_scalars(lambda x: change(x, dtype), value), name, summary)


cast: Conversion = _conversion("cast", convert, "`value` in the type `dtype`.")
bitcast: Conversion = _conversion("bitcast", reinterpret, "The bits of `value`, read as `dtype`.")

_real_where = _primitive("where", "condition x y", "`x` if `condition` holds, else `y`")


@functools.wraps(_real_where)
def _where(*operands: Any) -> Any:
    if len(operands) != 3 or not any(isinstance(x, complex | CustomNode) for x in operands[1:]):
        return _real_where(*operands)
    condition, x, y = operands[0], *map(Traced._to_complex, operands[1:])
    return type(x)(_real_where(condition, x.real, y.real), _real_where(condition, x.imag, y.imag))


where: Ternary = _where
fma: Ternary = _primitive("fma", "x y z", "`x * y + z`")
minimum: Binary = _primitive("minimum", "x y", "The lesser, or NaN if either is")
maximum: Binary = _primitive("maximum", "x y", "The greater, or NaN if either is")
pow: Binary = _primitive("pow", "x y", "`x ** y`")
fmod: Binary = _primitive("fmod", "x y")
truncdiv: Binary = _primitive("truncdiv", "x y", "The quotient of integers, rounded towards zero")
atan2: Binary = _primitive("atan2", "y x")
hypot: Binary = _primitive("hypot", "x y")
copysign: Binary = _primitive("copysign", "x y")
nextafter: Binary = _primitive("nextafter", "x y")
stop_gradient: Unary = _primitive("stop_gradient", gives="`x`, with no gradient flowing back")
straight_through: Binary = _primitive("straight_through", "x y", "`x`, with `y`'s derivatives")
abs: Unary = _primitive("abs", gives="The absolute value")
sqrt: Unary = _primitive("sqrt")
cbrt: Unary = _primitive("cbrt")
exp: Unary = _primitive("exp")
exp2: Unary = _primitive("exp2")
expm1: Unary = _primitive("expm1")
log: Unary = _primitive("log")
log2: Unary = _primitive("log2")
log10: Unary = _primitive("log10")
log1p: Unary = _primitive("log1p")
sin: Unary = _primitive("sin")
cos: Unary = _primitive("cos")
tan: Unary = _primitive("tan")
asin: Unary = _primitive("asin")
acos: Unary = _primitive("acos")
atan: Unary = _primitive("atan")
sinh: Unary = _primitive("sinh")
cosh: Unary = _primitive("cosh")
tanh: Unary = _primitive("tanh")
asinh: Unary = _primitive("asinh")
acosh: Unary = _primitive("acosh")
atanh: Unary = _primitive("atanh")
erf: Unary = _primitive("erf")
erfc: Unary = _primitive("erfc")
gamma: Unary = _primitive("gamma")
lgamma: Unary = _primitive("lgamma")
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
sigmoid: Unary = _primitive("sigmoid", gives="The logistic function")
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


def _softplus(x: Scalar) -> Scalar:
    positive = x > 0  # each side takes the form whose exponential cannot overflow
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))


softplus: Unary = _formula("softplus", lambda x: _softplus(x * 1.0), gives="`log(1 + exp(x))`")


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
