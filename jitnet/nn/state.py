"""Validation of a saved state against the Variables that it is loaded into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import Array
from jitnet.eager.tensors import Tensor
from jitnet.errors import DTypeError, ShapeError
from jitnet.lang.host_arrays import array_of

_MOST_LISTED = 6


def fitted(name: str, value: Any, like: Tensor | Array) -> Array:
    """Check that `value` is real and has the shape of `like`, and copy it in that dtype."""
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise DTypeError(f"{name!r} must be an array of real numbers, not of {array.dtype}")
    if array.shape != like.shape:
        raise ShapeError(f"{name!r} must have the shape {like.shape}, not {array.shape}")
    return array_of(array, like.dtype)


def listed(names: Sequence[Any]) -> str:
    """The first few of `names`, for a message."""
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more or "none"
