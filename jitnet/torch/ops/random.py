"""Random ops. The numbers follow torch's seed, but are not those that torch would draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import random
from jitnet.kernels.movement import reshape
from jitnet.kernels.utils.precision import widened
from jitnet.lang import DType, Scalar, Value
from jitnet.torch.ops.registry import convert_all, converts

_DRAW = jl.as_dtype("float32")
_BITS = 24  # of one draw


@converts("rand")
def rand(shape: Sequence[int], *bounds: float, dtype: DType, key: Value) -> Value:
    return reshape(random.uniform(key, math.prod(shape), dtype, *bounds), shape)


@converts("randn")
def randn(shape: Sequence[int], *moments: float, dtype: DType, key: Value) -> Value:
    return reshape(random.normal(key, math.prod(shape), dtype, *moments), shape)


@converts("randint randint.low")
def randint(*args: Any, key: Value) -> Value:
    (low, high), shape = (0, *args[:-1])[-2:], args[-1]

    def process(*index: Scalar) -> Scalar:
        draws = (jl.random(key, jl.ravel(index, shape), part) for part in range(3))
        a, b, c = (jl.cast(draw * (1 << _BITS), "uint64") for draw in draws)
        bits = a << 2 * _BITS | b << _BITS | c
        return jl.cast(bits % jl.cast(high - low, "uint64"), "int64") + low

    return jl.compute(shape, process)


@converts("native_dropout")
def dropout(x: Value, p: float, train: bool | None, *, key: Value) -> tuple[Value, Value]:
    if train is False:
        return x, jl.full(x.shape, True)
    mask = random.dropout_mask(key, x.shape, p)
    return widened(x) * mask * (0.0 if p == 1 else 1 / (1 - p)), mask


convert_all(
    {
        "rand_like uniform": (
            lambda x, *bounds, dtype, key: rand(x.shape, *bounds, dtype=dtype, key=key)
        ),
        "randn_like normal_functional": (
            lambda x, *moments, dtype, key: randn(x.shape, *moments, dtype=dtype, key=key)
        ),
        "exponential": (
            lambda x, rate, *, key: -jl.log1p(-rand(x.shape, dtype=_DRAW, key=key)) / rate
        ),
        "bernoulli": lambda p, *, key: random.bernoulli(key, p),
        "bernoulli.p": lambda x, p, *, key: ~random.dropout_mask(key, x.shape, p),
    }
)
