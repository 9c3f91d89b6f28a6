"""Spreads work that releases the GIL, such as hashing and copying, over threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from jitnet.utils.lazy import LazyModule

futures = LazyModule("concurrent.futures")  # which imports `logging`

T = TypeVar("T")
R = TypeVar("R")

_BYTES_PER_THREAD = 1 << 22
_MOST_THREADS = 8


def thread_map(function: Callable[[T], R], items: Sequence[T], size: int, cores: int) -> list[R]:
    """`function` of each item, on as many of `cores` as work on `size` bytes pays for."""
    if (threads := min(cores, size // _BYTES_PER_THREAD, len(items), _MOST_THREADS)) < 2:
        return list(map(function, items))
    with futures.ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
