"""Random values. Each element is a pure function of a key and its flat position."""

from __future__ import annotations

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import DTypeError
from jitnet.kernels.precision import element, float_type, widened
from jitnet.lang import Operand, Scalar, Value

_DRAW = jl.as_dtype("float32")
_HALF_LEVELS = {"float16": 2**11, "bfloat16": 2**8}
"""How many evenly spaced numbers of [0, 1) each half holds. A finer draw could round up to 1."""


def _float_only(dtype: DTypeLike) -> jl.DType:
    if not jl.is_float(dtype := jl.as_dtype(dtype)):
        raise DTypeError(f"random numbers are drawn as floats, not as {dtype}")
    return dtype


@jl.define
def uniform(
    key: Value, count: int, dtype: DTypeLike, low: Operand = 0.0, high: Operand = 1.0
) -> Value:
    """`count` numbers spread evenly between `low` and `high`."""
    levels = _HALF_LEVELS.get(_float_only(dtype).name)

    def unit(i: Scalar) -> Scalar:
        draw = jl.random(key, i)
        return jl.floor(draw * levels) / levels if levels else draw

    return jl.cast(jl.compute(count, unit) * (high - low) + low, dtype)


@jl.define
def normal(key: Value, count: int, dtype: DTypeLike) -> Value:
    """`count` numbers of mean zero and variance one, by the Box-Muller transform."""

    def process(i: Scalar) -> Scalar:
        radius = jl.sqrt(-2 * jl.log(1 - jl.random(key, 2 * i)))
        return radius * jl.cos(jl.tau * jl.random(key, 2 * i + 1))

    return jl.compute(count, process, _float_only(dtype))


@jl.define
def dropout_mask(key: Value, shape: jl.Shape, p: Operand) -> Value:
    """Which elements stay, when each is dropped with probability `p`."""
    return jl.compute(shape, lambda *i: jl.random(key, jl.ravel(i, shape)) >= element(p, _DRAW))


@jl.define
def dropout(x: Value, key: Value, p: Operand) -> Value:
    """`x` with elements zeroed with probability `p`, and the others scaled to keep its mean."""
    wide = widened(x)
    share = 1 - element(p, wide.dtype)
    scaled = wide * jl.where(share > 0, 1 / share, 0)
    return jl.cast(jl.where(dropout_mask(key, x.shape, p), scaled, 0), float_type(x.dtype))
