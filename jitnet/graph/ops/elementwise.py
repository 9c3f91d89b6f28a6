"""Converters for elementwise nodes: arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

import jitnet.lang as jl
from jitnet.graph.ops.host_op import refuse_trace
from jitnet.graph.ops.operands import ELEMENT_TYPES, single_or
from jitnet.graph.ops.registry import converts
from jitnet.kernels import subgradients
from jitnet.kernels.quantization import POWERS_OF_TWO, power_of_two, saturated
from jitnet.lang import Scalar, Value

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_ROUND_MODES = ("up", "down", "nearest")


def _divide(a: Scalar, b: Scalar) -> Scalar:
    return a / b if jl.is_float(a.dtype) else jl.truncdiv(a, b)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if jl.is_float(base.dtype):
        return base**exponent
    exact = "float64" if jl.is_float(exponent.dtype) else "int64"
    return jl.cast(base, exact) ** jl.cast(exponent, exact)


_ARITHMETIC: dict[str, Callable[..., Scalar]] = {
    "Abs": jl.abs, "Neg": operator.neg, "Sign": jl.sign, "Reciprocal": lambda x: 1 / x,
    "Ceil": jl.ceil, "Floor": jl.floor, "Round": jl.round, "Sqrt": jl.sqrt, "Erf": jl.erf,
    "Exp": jl.exp, "Expm1": jl.expm1, "Log": jl.log, "Log1p": jl.log1p,
    "Sin": jl.sin, "Cos": jl.cos, "Tan": jl.tan,
    "Asin": jl.asin, "Acos": jl.acos, "Atan": jl.atan,
    "Sinh": jl.sinh, "Cosh": jl.cosh, "Tanh": jl.tanh,
    "Asinh": jl.asinh, "Acosh": jl.acosh, "Atanh": jl.atanh,
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide, "Pow": _power,
    "Not": operator.invert, "And": operator.and_, "Or": operator.or_, "Xor": operator.xor,
    "BitwiseNot": operator.invert, "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Mean": lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(subgradients.minimum, xs),
    "Max": lambda *xs: functools.reduce(subgradients.maximum, xs),
}  # fmt: skip
"""Formulas whose result has the type of the first input."""

_PREDICATES: dict[str, Callable[..., Scalar]] = {
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge, "IsNaN": jl.isnan,
}  # fmt: skip


def _node(formula: Callable[..., Scalar], dtype: str | None = None) -> Callable[..., Value]:
    return lambda *inputs: jl.elementwise(
        lambda *xs: jl.cast(formula(*xs), dtype or xs[0].dtype), *inputs
    )


for _op_type, _formula in _ARITHMETIC.items():
    converts(_op_type)(_node(_formula))
for _op_type, _formula in _PREDICATES.items():
    converts(_op_type)(_node(_formula, "bool"))


@converts("Identity")
def identity(x: Any) -> Any:
    return x


@converts("Mod", fmod=(0, 1))
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return jl.fmod(a, b) if fmod else a % b


@converts("BitShift", direction=("LEFT", "RIGHT"))
def bit_shift(x: Value, shift: Value, *, direction: str) -> Value:
    return x << shift if direction == "LEFT" else x >> shift


@converts("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return jl.isinf(x) & jl.where(x < 0, bool(detect_negative), bool(detect_positive))


@converts("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    return jl.where(condition, x, y)


@converts("Clip")
def clip_by_attributes(
    x: Value, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT
) -> Value:
    return subgradients.clamp(x, min, max)


@converts("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return subgradients.clamp(x, single_or(low, None), single_or(high, None))


def _converted(x: Value, dtype: str, saturate: int, round_mode: str) -> Value:
    """Cast `x`. `saturate` applies only to float8 types, and `round_mode` only to float8_e8m0."""
    if dtype == POWERS_OF_TWO:
        return power_of_two(x, round_mode, bool(saturate))
    return jl.cast(saturated(x, dtype) if saturate and dtype.startswith("float8") else x, dtype)


@converts("Cast", to=(*ELEMENT_TYPES, TensorProto.STRING), round_mode=_ROUND_MODES)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    if to == TensorProto.STRING:  # the executor does that on the host
        refuse_trace()
    return _converted(x, ELEMENT_TYPES[to], saturate, round_mode)


@converts("CastLike", round_mode=_ROUND_MODES)
def cast_like(x: Value, model: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _converted(x, model.dtype.name, saturate, round_mode)


@converts("BitCast", to=ELEMENT_TYPES)
def bit_cast(x: Value, *, to: int) -> Value:
    raw = jl.cast(x, "uint8") if x.dtype == bool else x
    if ELEMENT_TYPES[to] == "bool":
        return jl.bitcast(raw, "uint8") != 0
    return jl.bitcast(raw, ELEMENT_TYPES[to])
