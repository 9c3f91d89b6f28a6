"""Counter-based random numbers: each element is a pure function of a key and its flat index."""

from __future__ import annotations

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels import reductions
from jitnet.kernels.activations import softmax
from jitnet.kernels.movement import expand_dims, squeeze
from jitnet.kernels.sorting import topk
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
def normal(
    key: Value, count: int, dtype: DTypeLike, mean: Operand = 0.0, std: Operand = 1.0
) -> Value:
    """`count` numbers from a normal distribution, by the Box-Muller transform."""
    dtype = _float_only(dtype)
    wide = dtype if dtype == "float64" else _DRAW

    def process(i: Scalar) -> Scalar:
        radius = jl.sqrt(-2 * jl.log(1 - jl.random(key, 2 * i)))
        unit = radius * jl.cos(jl.tau * jl.random(key, 2 * i + 1))
        return jl.cast(unit, wide) * element(std, wide) + element(mean, wide)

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
    cdf = reductions.cumsum(softmax(widened(logits)), 1, "float64")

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


@jl.define
def multinomial(key: Value, weights: Value, count: int, replacement: bool) -> Value:
    """Draw `count` class indices for each row of `weights`, in proportion to those weights."""
    if weights.ndim == 1:
        return squeeze(multinomial(key, expand_dims(weights, 0), count, replacement), 0)
    if weights.ndim != 2:
        raise ShapeError(f"weights must be a vector or a matrix, not of shape {weights.shape}")
    weights, needed = jl.stop_gradient(widened(weights)), 1 if replacement else count
    usable = reductions.all((weights >= 0) & jl.isfinite(weights))
    if jl.known(usable & reductions.all(reductions.sum(weights > 0, 1) >= needed)) != [True]:
        raise ArgumentError(
            f"weights must be finite and not negative, with {needed} or more above zero in each row"
        )
    logits = jl.log(weights)
    if replacement:
        return categorical(key, logits, count)

    def perturbed(n: Scalar, k: Scalar) -> Scalar:
        """The Gumbel top-k trick: the top perturbed logits are a sample without replacement."""
        return logits[n, k] - jl.log(-jl.log(jl.maximum(jl.random(key, n, k), 2.0**-25)))

    return topk(jl.compute(logits.shape, perturbed), count)[1]
