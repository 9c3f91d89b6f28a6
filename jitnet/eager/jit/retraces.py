"""Warning a user whose function is traced again and again."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable

from jitnet.lang.tracing import is_library

_MOST_RETRACES = 8


class Retraces:
    """The values of each static, and of each piece of outside state, that have caused a trace."""

    def __init__(self, function_name: str, most: int = _MOST_RETRACES) -> None:
        self._function_name, self._most = function_name, most
        self._seen: dict[str, set[Hashable]] = {}

    def count_change(self, name: str) -> None:
        """Notes a trace that was needed because a guard on `name` failed."""
        self.count(name, len(self._seen.setdefault(name, {None})))

    def count(self, name: str, key: Hashable) -> None:
        """Notes a trace in which `name` has the value `key`."""
        seen = self._seen.setdefault(name, set())
        if len(seen) > self._most or key in seen:
            return
        seen.add(key)
        if len(seen) > self._most:
            frame, level = sys._getframe(), 1
            while frame.f_back is not None and is_library(frame):
                frame, level = frame.f_back, level + 1
            warnings.warn(
                f"{self._function_name} was traced again {self._most} times because `{name}` "
                "changed; pass a number that changes often as a 0-d tensor, and keep state that "
                "the function updates in a jn.Variable",
                RuntimeWarning,
                stacklevel=level,
            )
