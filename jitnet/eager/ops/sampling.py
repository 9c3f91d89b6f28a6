"""Public random ops, which are reproducible with `jn.seed`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from jitnet.eager.ops.arrays import Sizes, reshape
from jitnet.eager.ops.convert import TENSOR_LIKE_TYPES, as_setting, as_tensor_like, operation
from jitnet.eager.ops.rng import next_key
from jitnet.errors import ArgumentError
from jitnet.kernels import random
from jitnet.kernels.utils.axes import as_shape
from jitnet.lang.tracing import ACTIVE

_uniform = operation(random.uniform, "count")
_normal = operation(random.normal, "count")
_multinomial = operation(random.multinomial, "count")


def key_on(device: str) -> Any:
    """A fresh key for an op on `device`."""
    return next_key().to(device) if ACTIVE.get() is None else next_key()


def probability(p: float) -> float:
    """Validate a dropout probability, and return it as a float."""
    if not 0 <= p <= 1:
        raise ArgumentError(f"a dropout probability must be between 0 and 1, not {p}")
    return float(p)


def dropout_rate(p: Any) -> Any:
    """A dropout probability as a float or a 0-d tensor; None for the number zero."""
    return p if isinstance(p, TENSOR_LIKE_TYPES) else probability(p) or None


def drawn(
    draw: Callable[..., Any], shape: Any, dtype: DTypeLike | None, device: str, *settings: float
) -> Any:
    """Draw a flat vector and reshape it, so that one kernel serves every shape."""
    sizes = as_shape(as_setting(shape[0]) if len(shape) == 1 else shape)
    dtype = float if dtype is None else dtype
    return reshape(draw(key_on(device), math.prod(sizes), dtype, *settings), sizes)


def rand(*shape: Sizes, dtype: DTypeLike | None = None, device: str = "cpu") -> Any:
    """Uniform random numbers in [0, 1). The shape is one tuple, or separate sizes."""
    return drawn(_uniform, shape, dtype, device, 0.0, 1.0)


def randn(*shape: Sizes, dtype: DTypeLike | None = None, device: str = "cpu") -> Any:
    """Standard normal random numbers. The shape is one tuple, or separate sizes."""
    return drawn(_normal, shape, dtype, device)


def multinomial(weights: Any, num_samples: int, replacement: bool = False) -> Any:
    """Draw indices along the last axis of `weights`, in proportion to those weights."""
    weights = as_tensor_like(weights)
    return _multinomial(key_on(weights.device), weights, num_samples, replacement)


def symmetric(shape: Sizes, bound: float, dtype: DTypeLike | None, device: str) -> Any:
    """Uniform random numbers between `-bound` and `bound`."""
    return drawn(_uniform, [shape], dtype, device, -bound, bound)
