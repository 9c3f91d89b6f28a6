"""Converters for random nodes and Dropout.

Each takes a PRNG key before the node's own inputs. `graph/training/prng_keys.py` supplies the key,
with the node's `seed` already folded into it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from onnx import TensorProto

import jitnet.lang as jl
from jitnet.graph.ops.operands import ELEMENT_TYPES, FLOAT_TYPES, single, single_or
from jitnet.graph.ops.registry import F, converts
from jitnet.graph.ops.scan_steps import DOMAIN
from jitnet.kernels import random
from jitnet.kernels.creation import full_like
from jitnet.kernels.movement import reshape
from jitnet.kernels.utils.axes import as_shape
from jitnet.lang import Operand, Value
from jitnet.lang.shapes import element

RANDOM_OPS = {f"{DOMAIN}::Dropping"}
"""The node kinds that take a PRNG key."""

_MULTIPLIER = 0x5851F42D4C957F2D  # odd, so multiplying by it keeps distinct keys distinct


def converts_random(op_type: str, since: int = 1, **choices: Collection[Any]) -> Callable[[F], F]:
    """Register a converter twice: without its key for validation, and with it for tracing."""

    def register(function: F) -> F:
        RANDOM_OPS.add(op_type)
        converts(op_type, since, "", **choices)(functools.partial(function, None))
        return converts(op_type, domain=DOMAIN)(function)

    return register


@converts("Key", domain=DOMAIN)
def derive_key(key: Value, *counters: Value, salt: int) -> Value:
    """Derive the key of one node in one iteration of its enclosing loops."""
    for number in (salt, *map(element, counters)):
        key = key * _MULTIPLIER + jl.as_value(number)
    return key


def _drawn(
    key: Value, shape: Sequence[int], dtype: Any, draw: Callable[..., Value], *bounds: float
) -> Value:
    return reshape(draw(key, math.prod(as_shape(shape)), dtype, *bounds), shape)


def _type_like(x: Value, dtype: int | None) -> Any:
    return x.dtype if dtype is None else ELEMENT_TYPES[dtype]


@converts_random("RandomUniform", dtype=FLOAT_TYPES)
def uniform(
    key: Value,
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return _drawn(key, shape, ELEMENT_TYPES[dtype], random.uniform, low, high)


@converts_random("RandomUniformLike", dtype=FLOAT_TYPES)
def uniform_like(
    key: Value,
    x: Value,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    return _drawn(key, x.shape, _type_like(x, dtype), random.uniform, low, high)


@converts_random("RandomNormal", dtype=FLOAT_TYPES)
def normal(
    key: Value,
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _drawn(key, shape, ELEMENT_TYPES[dtype], random.normal, mean, scale)


@converts_random("RandomNormalLike", dtype=FLOAT_TYPES)
def normal_like(
    key: Value,
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    return _drawn(key, x.shape, _type_like(x, dtype), random.normal, mean, scale)


@converts_random("Bernoulli", since=15, dtype=ELEMENT_TYPES)
def bernoulli(
    key: Value, p: Value, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    return jl.cast(random.bernoulli(key, p), _type_like(p, dtype))


@converts_random("Multinomial", since=7, dtype=(TensorProto.INT32, TensorProto.INT64))
def multinomial(
    key: Value,
    logits: Value,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    return jl.cast(random.categorical(key, logits, sample_size), ELEMENT_TYPES[dtype])


@converts("Dropout", since=7)
def dropout_7(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """Inference drops nothing, whatever the ratio. The mask has the input's dtype."""
    return x, full_like(x, 1)


@converts("Dropout", since=10)
def dropout_10(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return dropout(None, x)


@converts_random("Dropout", since=12)
def dropout(
    key: Value | None,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> tuple[Value, Value]:
    """`key` is None where `training_mode` is known to be false."""
    if key is None or training_mode is None:
        return x, full_like(x, True, bool)
    p = jl.where(single(training_mode), single_or(ratio, 0.5), 0)
    return dropping(key, x, p)


@converts("Dropping", domain=DOMAIN)
def dropping(
    key: Value, x: Value, given: Value | None = None, *, ratio: float = 0.5, boolean: bool = True
) -> tuple[Value, Value]:
    """Dropout of any opset in training mode. Its ratio is an input, or else an attribute."""
    p: Operand = ratio if given is None else jl.stop_gradient(single(given))
    kept = random.dropout_mask(key, x.shape, p)
    y = jl.cast(random.dropout(x, key, p), x.dtype)
    return y, kept if boolean else jl.cast(kept, x.dtype)
