"""Random values. Each element is a pure function of a key and its flat position."""

from __future__ import annotations

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import DTypeError, ShapeError
from jitnet.kernels.activations import softmax
from jitnet.kernels.reductions import cumsum
from jitnet.kernels.utils.precision import element, float_type, widened
from jitnet.lang import Operand, Scalar, Value

_DRAW = jl.as_dtype("float32")
_HALVINGS = 32  # enough to find one among any number of classes that an int32 can name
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
    """Which elements stay, when each is dropped with probability `p`."""
    return jl.compute(shape, lambda *i: jl.random(key, jl.ravel(i, shape)) >= element(p, _DRAW))


@jl.define
def dropout(x: Value, key: Value, p: Operand) -> Value:
    """`x` with elements zeroed with probability `p`, and the others scaled to keep its mean."""
    wide = widened(x)
    share = 1 - element(p, wide.dtype)
    scaled = wide * jl.where(share > 0, 1 / share, 0)
    return jl.cast(jl.where(dropout_mask(key, x.shape, p), scaled, 0), float_type(x.dtype))


@jl.define
def bernoulli(key: Value, p: Value) -> Value:
    """True at each place with the probability that `p` gives for it."""
    return jl.compute(
        p.shape, lambda *i: jl.random(key, jl.ravel(i, p.shape)) < element(p[i], _DRAW)
    )


@jl.define
def categorical(key: Value, logits: Value, count: int) -> Value:
    """`count` classes for each row of `logits`, drawn with replacement by their softmax."""
    if logits.ndim != 2 or logits.shape[1] == 0 or count < 0:
        raise ShapeError(f"cannot draw {count} classes from logits of shape {logits.shape}")
    rows, classes = logits.shape
    # In float32, a running total would swallow the many small shares of a large vocabulary.
    totals = cumsum(softmax(widened(logits)), 1, "float64")

    def process(n: Scalar, k: Scalar) -> Scalar:
        target = jl.random(key, n, k) * totals[n, classes - 1]

        def halve(_: Scalar, span: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            low, high = span
            middle = (low + high) // 2
            beyond = jl.load(totals, (n, middle)) <= target
            return jl.where(beyond, middle + 1, low), jl.where(beyond, high, middle)

        first: Scalar = jl.fold(_HALVINGS, (0, classes - 1), halve)[0]
        return first

    return jl.compute((rows, count), process, "int64")
