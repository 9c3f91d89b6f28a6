"""Storing what a step wrote to Variables: all of it or none, and never over another thread's."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jitnet.backends.protocol import Storage

Moment: TypeAlias = tuple[int, int]
"""A tick of a clock that all threads share, and the thread that took it."""

_TICKS = itertools.count()


def now() -> Moment:
    """A moment that comes after all earlier ones."""
    return next(_TICKS), threading.get_ident()


def overtaken(variables: Iterable[Any], began: Moment) -> bool:
    """Whether another thread has written to one of `variables` since `began`."""
    return any(x._last_write > began and x._last_write[1] != began[1] for x in variables)


def commit(writes: Sequence[tuple[Any, str, Storage | None]]) -> None:
    """Stores a value or a gradient in each variable, even if Ctrl-C comes halfway through."""
    try:
        for variable, field, storage in writes:
            variable._commit(field, storage)
    except KeyboardInterrupt:
        commit(writes)
        raise
