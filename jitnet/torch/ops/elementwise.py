"""Pointwise ops, with torch's type promotion."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

import jitnet.lang as jl
from jitnet.lang import DType, Scalar, Value
from jitnet.torch.dtypes import from_torch, to_torch
from jitnet.torch.ops.registry import convert_all, converts, op_named

_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 hypot lgamma log log10
    log1p log2 maximum minimum rsqrt sigmoid sin sinh sqrt tan tanh
"""
_ARITHMETIC = """
    add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar neg
    reciprocal pow.Tensor_Scalar tanh_backward sigmoid_backward
"""
ARITHMETIC = frozenset(map(op_named, (_ARITHMETIC + _SAME_NAME).split()))
"""The continuous ops that compute 16-bit floats in float32, whatever their operands' types."""


def computed_in(dtype: DType, formula: Callable[..., Any], *operands: Any) -> Value:
    """`formula` of the operands as `dtype`. 16-bit floats are computed in float32."""
    wide = "float32" if jl.is_half(dtype) else dtype
    return jl.elementwise(lambda *xs: formula(*(jl.cast(x, wide) for x in xs)), *operands)


def promoted(formula: Callable[..., Any]) -> Callable[..., Value]:
    """The converter that computes `formula` in the type of the result."""
    return lambda *operands, dtype: computed_in(dtype, formula, *operands)


def _common_type(*operands: Any) -> DType:
    def example(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1][: x.ndim], dtype=to_torch(x.dtype), device="meta")
        return (0.0 if jl.is_float(x.dtype) else 0) if isinstance(x, Scalar) else x

    return from_torch(torch.result_type(*map(example, operands)))


def _comparison(test: Callable[..., Any]) -> Callable[..., Value]:
    def compare(a: Any, b: Any) -> Value:
        dtype = _common_type(a, b)
        return jl.elementwise(lambda x, y: test(jl.cast(x, dtype), jl.cast(y, dtype)), a, b)

    return compare


def _logical(formula: Callable[..., Any]) -> Callable[..., Value]:
    return lambda *operands: computed_in(jl.as_dtype(bool), formula, *operands)


def _of_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if jl.is_float(x.dtype) else x


def _scaled(x: Scalar, alpha: Any) -> Scalar:
    return x if type(alpha) is int and alpha == 1 else x * jl.cast(alpha, x.dtype)


@converts("add.Tensor add.Scalar")
def add(a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1, dtype: DType) -> Value:
    return computed_in(dtype, lambda x, y: x + _scaled(_scaled(y, factor), alpha), a, b)


@converts("sub.Tensor sub.Scalar")
def sub(a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1, dtype: DType) -> Value:
    return computed_in(dtype, lambda x, y: x - _scaled(_scaled(y, factor), alpha), a, b)


@converts("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(a: Any, b: Any, *, rounding_mode: str | None = None, dtype: DType) -> Value:
    truncated = (lambda x, y: jl.trunc(x / y)) if jl.is_float(dtype) else jl.truncdiv
    formulas: Any = {None: operator.truediv, "floor": operator.floordiv, "trunc": truncated}
    return computed_in(dtype, formulas[rounding_mode], a, b)


@converts("pow.Tensor_Scalar")
def power(x: Value, exponent: Any, *, dtype: DType) -> Value:
    """A constant exponent stays a number, so that small powers become multiplications."""
    if isinstance(exponent, Scalar):
        return computed_in(dtype, jl.pow, x, exponent)
    roots: Any = {0.5: jl.sqrt, -0.5: jl.rsqrt}
    return computed_in(dtype, roots.get(exponent, lambda base: base**exponent), x)


@converts("clamp clamp.Tensor hardtanh")
def clamp(x: Value, low: Any, high: Any = None, *, dtype: DType) -> Value:
    x = x if low is None else computed_in(dtype, jl.maximum, x, low)
    return x if high is None else computed_in(dtype, jl.minimum, x, high)


@converts("where.self")
def where(condition: Value, a: Any, b: Any, *, dtype: DType) -> Value:
    def select(test: Scalar, x: Scalar, y: Scalar) -> Scalar:
        return jl.where(jl.cast(test, bool), jl.cast(x, dtype), jl.cast(y, dtype))

    return jl.elementwise(select, condition, a, b)


@converts("sign")
def sign(x: Value) -> Value:
    """Unlike numpy's, it is zero at NaN."""
    return x if x.dtype == bool else jl.cast(x > 0, "int8") - jl.cast(x < 0, "int8")


@converts("signbit")
def signbit(x: Value) -> Value:
    return (jl.copysign(1.0, x) if jl.is_float(x.dtype) else x) < 0


convert_all({name: promoted(getattr(jl, name)) for name in _SAME_NAME.split()})
convert_all(
    {
        f"{name}.Tensor {name}.Scalar": _comparison(getattr(operator, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    }
)
convert_all(
    {
        "abs": lambda x: jl.abs(x),
        "neg": promoted(operator.neg),
        "reciprocal": promoted(lambda x: 1 / x),
        "mul.Tensor mul.Scalar": promoted(operator.mul),
        "floor_divide": promoted(operator.floordiv),
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": promoted(operator.mod),
        "fmod.Tensor fmod.Scalar": promoted(jl.fmod),
        "pow.Tensor_Tensor pow.Scalar": promoted(jl.pow),
        "copysign.Tensor copysign.Scalar": promoted(jl.copysign),
        "fmax": promoted(lambda a, b: jl.where((a >= b) | (b != b), a, b)),
        "fmin": promoted(lambda a, b: jl.where((a <= b) | (b != b), a, b)),
        "clamp_min clamp_min.Tensor": promoted(jl.maximum),
        "clamp_max clamp_max.Tensor": promoted(jl.minimum),
        "masked_fill.Scalar masked_fill.Tensor": (
            lambda x, mask, value, *, dtype: where(mask, value, x, dtype=dtype)
        ),
        "bitwise_and.Tensor bitwise_and.Scalar": promoted(operator.and_),
        "bitwise_or.Tensor bitwise_or.Scalar": promoted(operator.or_),
        "bitwise_xor.Tensor bitwise_xor.Scalar": promoted(operator.xor),
        "bitwise_not": promoted(operator.invert),
        "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": promoted(operator.lshift),
        "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": promoted(operator.rshift),
        "__lshift__.Tensor __lshift__.Scalar": promoted(operator.lshift),
        "__rshift__.Tensor __rshift__.Scalar": promoted(operator.rshift),
        "logical_and": _logical(operator.and_),
        "logical_or": _logical(operator.or_),
        "logical_xor": _logical(operator.xor),
        "logical_not": _logical(operator.invert),
        "isnan": lambda x: x != x,
        "isinf": lambda x: jl.isinf(x),
        "floor": _of_floats(jl.floor),
        "ceil": _of_floats(jl.ceil),
        "trunc": _of_floats(jl.trunc),
        "round": _of_floats(jl.round),
    }
)
