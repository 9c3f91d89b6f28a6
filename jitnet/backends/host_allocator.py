"""A caching allocator for host results, since faulting pages in costs more than filling them."""

from __future__ import annotations

import threading
import weakref
from collections import deque

import numpy as np

from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.utils.memory import ALIGNMENT, aligned_empty

SMALLEST, LARGEST = 1 << 16, 1 << 22
"""The bytes worth caching. malloc reuses smaller blocks itself, and larger ones get huge pages."""

_MAX_BLOCKS, _MAX_BYTES = 64, 1 << 25


class CachedBlock(np.ndarray):
    """Bytes that are lent to one array at a time, and are free once that array is finalized.

    numpy points a view at its base's own base only if both have the view's type. So each view of
    the borrower refers to the borrower, not to this subclass, and keeps it alive.
    """

    __slots__ = ("borrower", "start")
    borrower: weakref.ref[Array]
    start: int


class CachingAllocator:
    """Keeps the most recently allocated blocks, and reuses those that are free."""

    def __init__(self) -> None:
        self._blocks, self._bytes, self._lock = deque[CachedBlock](), 0, threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: DType, size: int) -> Array:
        """An aligned array of `size` bytes, in a block that is at most a quarter larger."""
        if not self._lock.acquire(blocking=False):  # after a fork, it might never be released
            return aligned_empty(shape, dtype)
        try:
            size += ALIGNMENT
            for block in self._blocks:
                if size <= len(block) <= size * 1.25 and block.borrower() is None:
                    return _lend(block, shape, dtype)
            # A size that keeps growing, as in decoding, gets room for the next steps.
            is_growing = any(size - size // 8 <= len(block) < size for block in self._blocks)
            block = CachedBlock(size + size // 8 * is_growing, np.uint8)
            block.start = -block.ctypes.data % ALIGNMENT
            array = _lend(block, shape, dtype)
            self._blocks.append(block)
            self._bytes += len(block)
            while len(self._blocks) > _MAX_BLOCKS or self._bytes > _MAX_BYTES:
                self._bytes -= len(self._blocks.popleft())
            return array
        finally:
            self._lock.release()


def _lend(block: CachedBlock, shape: tuple[int, ...], dtype: DType) -> Array:
    array: Array = np.ndarray(shape, dtype, block, block.start)
    block.borrower = weakref.ref(array)
    return array
