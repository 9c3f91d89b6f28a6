"""Host memory that is handed out again, since fresh pages cost more than filling them does."""

from __future__ import annotations

import sys
import threading
from collections import deque

import numpy as np

from jitnet.compiler.ir.dtypes import Array

SMALLEST, LARGEST = 1 << 16, 1 << 22
"""The sizes that are worth it. Smaller ones malloc keeps itself, and larger ones get huge pages."""

_MOST_BLOCKS = 64
_MOST_BYTES = 1 << 25


class Recycler:
    """The blocks that were given out last. One that no array refers to any more is free."""

    def __init__(self) -> None:
        self._blocks: deque[Array] = deque([np.empty(0, np.uint8)])
        self._unused = sys.getrefcount(self._blocks[0])
        self._bytes, self._lock = 0, threading.Lock()

    def block(self, size: int) -> Array:
        """At least `size` bytes, and at most a quarter more."""
        if not self._lock.acquire(blocking=False):  # waiting could outlast a fork
            return np.empty(size, np.uint8)
        try:
            return self._free_block(size)
        finally:
            self._lock.release()

    def holds(self, block: Array) -> bool:
        """Whether it keeps a reference to `block`."""
        return id(block) in map(id, tuple(self._blocks))

    def _free_block(self, size: int) -> Array:
        blocks = self._blocks
        for n in range(len(blocks)):
            if size <= len(blocks[n]) <= size * 1.25 and sys.getrefcount(blocks[n]) == self._unused:
                return blocks[n]
        room = size // 8
        is_growing = any(size - room <= len(earlier) < size for earlier in blocks)
        blocks.append(block := np.empty(size + room * is_growing, np.uint8))
        self._bytes += len(block)
        while len(blocks) > _MOST_BLOCKS or self._bytes > _MOST_BYTES:
            self._bytes -= len(blocks.popleft())
        return block
