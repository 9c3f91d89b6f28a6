"""Multinomial sampling."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels import reductions
from jitnet.kernels.movement import expand_dims, squeeze
from jitnet.kernels.random import categorical
from jitnet.kernels.sorting import topk
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Scalar, Value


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
