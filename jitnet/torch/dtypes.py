"""The element types that torch and jitnet share."""

from __future__ import annotations

import functools
from typing import Any

import torch

from jitnet.compiler.ir.dtypes import SHORT_NAMES, DType, as_dtype
from jitnet.errors import DTypeError

SHARED = {getattr(torch, name): name for name in SHORT_NAMES}


@functools.cache
def from_torch(dtype: Any) -> DType:
    """jitnet's type for one of torch's."""
    if dtype.is_complex:
        raise DTypeError(f"a wrapped op takes real tensors, not {dtype}; use torch.view_as_real")
    return as_dtype(str(dtype).removeprefix("torch."))


def to_torch(dtype: DType) -> Any:
    """torch's type for one of jitnet's."""
    return getattr(torch, dtype.name)
