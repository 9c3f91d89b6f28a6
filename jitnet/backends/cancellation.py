"""Stopping a long run from another thread, as Ctrl-C stops one on the main thread."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""Once this event is set, the run in this context ends at its next `check`."""


def check() -> None:
    """Raises if the run has been told to stop."""
    stop = STOP.get()
    if stop is not None and stop.is_set():
        raise CancelledError
