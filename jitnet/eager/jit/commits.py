"""Optimistic transactions on Variables: a step commits all of its writes or none."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from jitnet.backends.protocol import Storage
from jitnet.eager.jit.claims import settle
from jitnet.lang.tracing import ACTIVE
from jitnet.utils import locks

Timestamp: TypeAlias = tuple[int, int]
"""A tick of a clock that all threads share, and the thread that took it."""

_TICKS = itertools.count()


def now() -> Timestamp:
    """A timestamp that comes after all earlier ones."""
    return next(_TICKS), threading.get_ident()


def has_conflict(variables: Iterable[Any], began: Timestamp) -> bool:
    """Whether another thread has written to one of `variables` since `began`."""
    return any(x._last_write > began and x._last_write[1] != began[1] for x in variables)


def update(variable: Any, field: str, compute: Callable[[], Any]) -> Any:
    """Sets a Variable's value or gradient to `compute()`, again if another thread wrote first."""
    while True:
        seen, value = variable._last_write, compute()
        with locks.STATE if ACTIVE.get() is None else contextlib.nullcontext():
            settle([variable])
            if variable._last_write is seen:
                variable._set(field, variable._like(value))
                return value


def commit(writes: Sequence[tuple[Any, str, Storage | None]]) -> None:
    """Stores a value or a gradient in each variable, even if Ctrl-C comes halfway through."""
    try:
        for variable, field, storage in writes:
            variable._commit(field, storage)
    except KeyboardInterrupt:
        commit(writes)
        raise
