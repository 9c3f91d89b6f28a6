"""A least-recently-used (LRU) cache."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LRUCache(OrderedDict[K, V]):
    """Holds the `limit` entries that were most recently put or looked up."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def lookup(self, key: K) -> V | None:
        """The entry for `key`, which then counts as the newest."""
        try:
            self.move_to_end(key)
            return self[key]
        except KeyError:
            return None

    def put(self, key: K, value: V) -> V:
        """Stores `value` and returns it."""
        self[key] = value
        while len(self) > self.limit:
            with contextlib.suppress(KeyError):  # another thread got there first
                self.popitem(last=False)
        return value
