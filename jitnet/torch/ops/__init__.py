"""Converters from ATen ops to `jitnet.kernels`, with one module for each family."""

from jitnet.torch.ops import (  # noqa: F401 (importing a family registers it)
    activations,
    contractions,
    creation,
    elementwise,
    indexing,
    movement,
    normalization,
    pooling,
    random,
    reductions,
    sampling,
    strides,
    wrapped,
)
from jitnet.torch.ops.arithmetic import ON_SIZES
from jitnet.torch.ops.elementwise import ARITHMETIC
from jitnet.torch.ops.registry import CONVERTERS

__all__ = ["ARITHMETIC", "CONVERTERS", "ON_SIZES"]
