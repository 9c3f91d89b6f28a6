"""Spreads work that releases the GIL, such as hashing and copying, over threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from jitnet.utils.lazy import LazyModule

futures = LazyModule("concurrent.futures")  # only large work needs it

T = TypeVar("T")
R = TypeVar("R")

_BYTES_PER_THREAD = 1 << 22
_MOST_THREADS = 8


def thread_map(function: Callable[[T], R], items: Sequence[T], size: int, cores: int) -> list[R]:
    """`function` of each item, on as many of `cores` as work on `size` bytes pays for."""
    if (threads := min(cores, size // _BYTES_PER_THREAD, len(items), _MOST_THREADS)) < 2:
        return list(map(function, items))
    # One future for each thread, since a future costs more than the checksum of a small weight.
    jobs = enumerate(items)
    with futures.ThreadPoolExecutor(threads) as pool:
        shares = pool.map(lambda _: {n: function(item) for n, item in jobs}, range(threads))
        results = {n: result for share in shares for n, result in share.items()}
    return [results[n] for n in range(len(items))]
