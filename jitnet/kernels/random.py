"""Counter-based random numbers: each element is a pure function of a key and its flat index."""

from __future__ import annotations

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import DTypeError, ShapeError
from jitnet.kernels.activations import softmax
from jitnet.kernels.reductions import cumsum
from jitnet.kernels.utils.precision import element, float_type, widened
from jitnet.lang import Operand, Scalar, Value

_DRAW = jl.as_dtype("float32")
_BISECTION_STEPS = 32  # enough for any number of classes that fits an int32
_LEVELS = {"float16": 2**11, "bfloat16": 2**8}
"""How many evenly spaced values in [0, 1) each 16-bit float has. A finer draw could round to 1."""


def _float_only(dtype: DTypeLike) -> jl.DType:
    if not jl.is_float(dtype := jl.as_dtype(dtype)):
        raise DTypeError(f"random numbers are drawn as floats, not as {dtype}")
    return dtype


@jl.define
def uniform(
    key: Value, count: int, dtype: DTypeLike, low: Operand = 0.0, high: Operand = 1.0
) -> Value:
    """`count` samples of the uniform distribution between `low` and `high`."""
    levels = _LEVELS.get(_float_only(dtype).name)

    def unit(i: Scalar) -> Scalar:
        draw = jl.random(key, i)
        return jl.floor(draw * levels) / levels if levels else draw

    return jl.cast(jl.compute(count, unit) * (high - low) + low, dtype)


@jl.define
def normal(key: Value, count: int, dtype: DTypeLike, mean: float = 0.0, std: float = 1.0) -> Value:
    """`count` numbers from a normal distribution, by the Box-Muller transform."""
    dtype = _float_only(dtype)

    def process(i: Scalar) -> Scalar:
        radius = jl.sqrt(-2 * jl.log(1 - jl.random(key, 2 * i)))
        unit = radius * jl.cos(jl.tau * jl.random(key, 2 * i + 1))
        return jl.cast(unit, "float64" if dtype == "float64" else _DRAW) * std + mean

    return jl.compute(count, process, dtype)


@jl.define
def dropout_mask(key: Value, shape: jl.Shape, p: Operand) -> Value:
    """The keep mask of dropout: each element is false with probability `p`."""
    return jl.compute(shape, lambda *i: jl.random(key, jl.ravel(i, shape)) >= element(p, _DRAW))


@jl.define
def dropout(x: Value, key: Value, p: Operand) -> Value:
    """`x` with elements zeroed with probability `p`, and the others scaled to keep its mean."""
    wide = widened(x)
    keep = 1 - element(p, wide.dtype)
    scaled = wide * jl.where(keep > 0, 1 / keep, 0)
    return jl.cast(jl.where(dropout_mask(key, x.shape, p), scaled, 0), float_type(x.dtype))


@jl.define
def bernoulli(key: Value, p: Value) -> Value:
    """A boolean tensor whose elements are true with the probabilities `p`."""
    return jl.compute(
        p.shape, lambda *i: jl.random(key, jl.ravel(i, p.shape)) < element(p[i], _DRAW)
    )


@jl.define
def categorical(key: Value, logits: Value, count: int) -> Value:
    """`count` classes for each row of `logits`, drawn with replacement by their softmax."""
    if logits.ndim != 2 or logits.shape[1] == 0 or count < 0:
        raise ShapeError(f"cannot draw {count} classes from logits of shape {logits.shape}")
    rows, classes = logits.shape
    # A float32 cumulative sum would lose the many small probabilities of a large softmax.
    cdf = cumsum(softmax(widened(logits)), 1, "float64")

    def process(n: Scalar, k: Scalar) -> Scalar:
        target = jl.random(key, n, k) * cdf[n, classes - 1]

        def bisect(_: Scalar, span: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            low, high = span
            middle = (low + high) // 2
            beyond = jl.load(cdf, (n, middle)) <= target
            return jl.where(beyond, middle + 1, low), jl.where(beyond, high, middle)

        first: Scalar = jl.fold(_BISECTION_STEPS, (0, classes - 1), bisect)[0]
        return first

    return jl.compute((rows, count), process, "int64")
