"""Host memory: aligned allocation, and releasing the pages of a mapped file."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitnet.errors import out_of_memory

ALIGNMENT = 64
"""Buffers start on a cache line."""


def aligned_empty(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An uninitialised array that starts on a cache line."""
    try:
        raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise out_of_memory(error) from None
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def drop_pages(array: NDArray[Any]) -> None:
    """Release a memory-mapped weight's pages once it is packed. They are read again on demand."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and array.nbytes > mmap.PAGESIZE:
        start = array.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        spare = start % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, start - spare, array.nbytes + spare)
