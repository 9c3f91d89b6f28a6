"""A cancellation token: stops a long run from another thread, as Ctrl-C does on the main one."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""Once this event is set, the run in this context ends at its next `check`."""

INTERRUPTED = "a while loop was interrupted"
"""Among a kernel's errors, this marks one that may never end unless its error flag is set."""


def check() -> None:
    """Raises `CancelledError` if the current run has been cancelled."""
    stop = STOP.get()
    if stop is not None and stop.is_set():
        raise CancelledError
