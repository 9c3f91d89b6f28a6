"""Calls of a function under `functools.cache` or `lru_cache`, which keeps what it returns.

An entry cannot be rolled back, and must not hold a traced tensor. So under `jit` a miss runs
eagerly, unless its arguments belong to the trace, in which case no later call finds the entry.
"""

from __future__ import annotations

import gc
import inspect
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import FrameType
from typing import Any

import numpy as np

from jitnet.eager.base import TensorBase
from jitnet.eager.guards.kinds import is_constant
from jitnet.eager.guards.locations import is_traced
from jitnet.eager.guards.state import OutsideState
from jitnet.lang.scalars import Symbolic
from jitnet.lang.traced import Traced
from jitnet.lang.tracing import ACTIVE, untraced
from jitnet.utils import pytree


def eagerly() -> AbstractContextManager[None]:
    """Suspends the trace for a miss. In an op, the function may be written in `jitnet.lang`."""
    trace = ACTIVE.get()
    return untraced() if trace is not None and trace.origin is None else nullcontext()


class CacheCall:
    """One call of an outside cache, whose arguments the observer learns only from a miss."""

    def __init__(self, cache: Any, state: OutsideState) -> None:
        self._cache, self._state, self._suspended = cache, state, ExitStack()

    def enter(self, frame: FrameType) -> None:
        """Is told of each frame that the cache calls, before that runs."""
        wrapped = self._cache.__wrapped__
        function = wrapped if hasattr(wrapped, "__code__") else type(wrapped).__call__
        if frame.f_code is not getattr(function, "__code__", None):
            return
        names, rest, keywords, values = inspect.getargvalues(frame)
        arguments = [values[name] for name in (*names, rest, keywords) if name]
        if all(map(self._outlives_trace, pytree.flatten(arguments)[0])):
            self._suspended.enter_context(eagerly())

    def _outlives_trace(self, value: Any) -> bool:
        if is_constant(value) or isinstance(value, Symbolic):
            return True
        return not is_traced(value) and self._state.find(value) is not None

    def finish(self) -> list[Any]:
        """Resumes the trace. Tracks and gives the objects that the call may have returned."""
        self._suspended.close()
        cache, info = self._cache, self._cache.cache_info()
        held = gc.get_referents(cache)
        # After its type, a cache refers to its table, or to each entry's key, result and link type.
        results = held[1].values() if info.maxsize is None else held[2 : 3 * info.currsize : 3]
        fixed = TensorBase, Traced, np.ndarray
        found = [x for x in results if not (is_constant(x) or isinstance(x, fixed))]
        return [self._state.root(x, "a cached result").value for x in found]
