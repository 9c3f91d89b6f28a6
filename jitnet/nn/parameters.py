"""New parameters for the layers, with their default initial values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import as_dtype
from jitnet.eager.ops.sampling import symmetric
from jitnet.eager.variables import Variable
from jitnet.kernels.utils.axes import as_shape


def uniform(shape: Sequence[int], fan_in: float, device: str, dtype: DTypeLike) -> Variable:
    """A parameter drawn uniformly from [-1 / sqrt(fan_in), 1 / sqrt(fan_in)]."""
    bound = fan_in**-0.5 if fan_in > 0 else 0.0
    return Variable(symmetric(shape, bound, dtype, device))


def filled(shape: int | Sequence[int], value: float, device: str, dtype: DTypeLike) -> Variable:
    """A parameter filled with `value`."""
    return Variable(np.full(as_shape(shape), value, as_dtype(dtype)), device=device)
