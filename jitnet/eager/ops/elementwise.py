"""Public elementwise ops, with numpy's names, and the implementations of Python's operators."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.ops.convert import as_operand, as_tensor_like, check_call, operation
from jitnet.eager.ops.dynamic_numbers import DynamicNumber
from jitnet.kernels import reductions, subgradients
from jitnet.kernels.complexes import extended
from jitnet.lang import Operand, Scalar, Value
from jitnet.lang.functions import named
from jitnet.lang.scalars import as_scalars, operate
from jitnet.lang.values import map_scalars

Function = Callable[..., Any]

_NUMBERS = frozenset({bool, int, float, complex})
_STATIC_EXPONENTS = frozenset({-2, -1, -0.5, 0.5, 1, 2, 3, 4})
"""Exponents that get a specialized kernel, since the compiler can avoid `pow` for them."""


def _compiled(name: str, formula: Function, arity: int, scalars: str = "abc") -> Function:
    """Wrap `formula` as an op. Numbers for the parameters in `scalars` are run-time arguments."""

    def apply(*operands: Any) -> Any:
        result = map_scalars(lambda *xs: formula(*as_scalars(xs)), *operands)
        if isinstance(result, Scalar) and any(isinstance(x, DynamicNumber) for x in operands):
            return result if result._expr.free else jl.as_value(result)  # as for a plain number
        return result

    spellings: list[Function] = [
        lambda a: apply(a),
        lambda a, b: apply(a, b),
        lambda a, b, c: apply(a, b, c),
    ]
    function = spellings[arity - 1]
    function.__name__ = function.__qualname__ = name
    return builtin(extended(jl.define(function)), scalars=tuple(scalars[:arity]))


def _operator(op: str, arity: int = 2, scalars: str = "ab") -> Function:
    return _compiled(op, functools.partial(operate, op), arity, scalars)


_any_power, _static_power = _operator("pow"), _operator("pow", scalars="a")


def _power(base: Any, exponent: Any) -> Any:
    static = isinstance(exponent, int | float) and exponent in _STATIC_EXPONENTS
    return (_static_power if static else _any_power)(base, exponent)


_ARITHMETIC = ("add", "sub", "mul", "div", "floordiv", "mod", "and", "or", "xor", "shl", "shr")

OPERATORS: dict[str, Function] = {
    **{op: _operator(op) for op in (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge")},
    **{op: _operator(op, arity=1) for op in ("neg", "abs", "not")},
    "pow": _power,
}
"""The op behind each operator. Operands must already have passed through `as_operand`."""


def _public(name: str, run: Function, parameters: str = "x1 x2") -> Function:
    def function(*operands: Any) -> Any:
        ready = list(map(as_operand, operands))
        if _NUMBERS.issuperset(map(type, ready)):
            ready[:1] = map(as_tensor_like, ready[:1])
        try:
            return run(*ready)
        except TypeError:
            check_call(function, operands, {})
            raise

    summary = f"`{name}` of each element. Operands broadcast, as in numpy."
    return named(function, name, summary, parameters)


def _unary(name: str, formula: Function) -> Function:
    return _public(name, _compiled(name, formula, 1), "x")


def _binary(name: str, formula: Function) -> Function:
    return _public(name, _compiled(name, formula, 2))


add = _public("add", OPERATORS["add"])
subtract = _public("subtract", OPERATORS["sub"])
multiply = _public("multiply", OPERATORS["mul"])
divide = _public("divide", OPERATORS["div"])
floor_divide = _public("floor_divide", OPERATORS["floordiv"])
remainder = _public("remainder", OPERATORS["mod"])
power = _public("power", OPERATORS["pow"])
negative = _public("negative", OPERATORS["neg"], "x")
abs = _public("abs", OPERATORS["abs"], "x")
equal = _public("equal", OPERATORS["eq"])
not_equal = _public("not_equal", OPERATORS["ne"])
less = _public("less", OPERATORS["lt"])
less_equal = _public("less_equal", OPERATORS["le"])
greater = _public("greater", OPERATORS["gt"])
greater_equal = _public("greater_equal", OPERATORS["ge"])
bitwise_and = _public("bitwise_and", OPERATORS["and"])
bitwise_or = _public("bitwise_or", OPERATORS["or"])
bitwise_xor = _public("bitwise_xor", OPERATORS["xor"])
invert = _public("invert", OPERATORS["not"], "x")
left_shift = _public("left_shift", OPERATORS["shl"])
right_shift = _public("right_shift", OPERATORS["shr"])

logical_not = _unary("logical_not", lambda a: a == 0)
logical_and = _binary("logical_and", lambda a, b: (a != 0) & (b != 0))
logical_or = _binary("logical_or", lambda a, b: (a != 0) | (b != 0))
logical_xor = _binary("logical_xor", lambda a, b: (a != 0) ^ (b != 0))
isnan = _unary("isnan", jl.isnan)
isinf = _unary("isinf", jl.isinf)
isfinite = _unary("isfinite", jl.isfinite)

sign = _unary("sign", jl.sign)
ceil = _unary("ceil", jl.ceil)
floor = _unary("floor", jl.floor)
trunc = _unary("trunc", jl.trunc)
reciprocal = _unary("reciprocal", lambda a: 1 / a)
square = _unary("square", lambda a: a * a)
sqrt = _unary("sqrt", jl.sqrt)
rsqrt = _unary("rsqrt", jl.rsqrt)
cbrt = _unary("cbrt", jl.cbrt)
exp = _unary("exp", jl.exp)
exp2 = _unary("exp2", jl.exp2)
expm1 = _unary("expm1", jl.expm1)
log = _unary("log", jl.log)
log2 = _unary("log2", jl.log2)
log10 = _unary("log10", jl.log10)
log1p = _unary("log1p", jl.log1p)
erf = _unary("erf", jl.erf)
erfc = _unary("erfc", jl.erfc)
sin = _unary("sin", jl.sin)
cos = _unary("cos", jl.cos)
tan = _unary("tan", jl.tan)
arcsin = _unary("arcsin", jl.asin)
arccos = _unary("arccos", jl.acos)
arctan = _unary("arctan", jl.atan)
sinh = _unary("sinh", jl.sinh)
cosh = _unary("cosh", jl.cosh)
tanh = _unary("tanh", jl.tanh)
arcsinh = _unary("arcsinh", jl.asinh)
arccosh = _unary("arccosh", jl.acosh)
arctanh = _unary("arctanh", jl.atanh)


def _extremum(name: str, of_number: Function, of_tensors: Function) -> Function:
    """Tied tensors split the gradient. A tensor tied with a number gets none, as in relu."""
    return _binary(
        name, lambda a, b: (of_number if a._type.weak or b._type.weak else of_tensors)(a, b)
    )


minimum = _extremum("minimum", jl.minimum, subgradients.minimum)
maximum = _extremum("maximum", jl.maximum, subgradients.maximum)
fmod = _binary("fmod", jl.fmod)
arctan2 = _binary("arctan2", jl.atan2)
hypot = _binary("hypot", jl.hypot)
copysign = _binary("copysign", jl.copysign)
logaddexp = _binary("logaddexp", lambda a, b: reductions.logaddexp(a * 1.0, b * 1.0))
heaviside = _binary("heaviside", lambda a, b: jl.where(a == 0, b, jl.maximum(jl.sign(a), 0)))

where = _public("where", _compiled("where", jl.where, 3), "condition x y")
_between = _public("clip", _compiled("clip", subgradients.clamp, 3), "x min max")
_at_least = _binary("clip", subgradients.clamp)
_at_most = _binary("clip", lambda x, high: subgradients.clamp(x, None, high))


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """Clamp `x` to [min, max]. Either bound may be omitted."""
    if min is None:
        return astype(x, as_tensor_like(x).dtype) if max is None else _at_most(x, max)
    return _at_least(x, min) if max is None else _between(x, min, max)


@operation
@jl.define
def astype(x: Value, dtype: DTypeLike) -> Value:
    """Cast `x` to `dtype`. A cast from float to integer truncates."""
    return jl.cast(x, dtype)


@operation
@jl.define
def round(x: Value, decimals: int = 0) -> Value:
    """`x` rounded to `decimals` places, with ties to even."""
    if decimals == 0 or (decimals > 0 and not jl.is_float(x.dtype)):
        return jl.round(x)
    scale = 10.0 ** builtins.abs(decimals)

    def rounded(x: Scalar) -> Scalar:
        wide = x if jl.is_float(x.dtype) else jl.cast(x, "float64")
        result = jl.round(wide * scale) / scale if decimals > 0 else jl.round(wide / scale) * scale
        return jl.cast(result, x.dtype)

    return jl.elementwise(rounded, x)


@operation
@jl.define
def isclose(a: Value, b: Operand, rtol: float = 1e-5, atol: float = 1e-8) -> Value:
    """Whether each element of `a` is within `atol + rtol * |b|` of `b`."""

    def close(a: Scalar, b: Scalar) -> Scalar:
        return (a == b) | (jl.isfinite(b) & (jl.abs(a * 1.0 - b) <= atol + rtol * jl.fabs(b)))

    return jl.elementwise(close, a, b)
