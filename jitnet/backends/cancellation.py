"""Where a run may be stopped: by a token that another thread sets, or by a deferred signal."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would convert each handler, slowly
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from jitnet.utils.lazy import LazyModule

futures = LazyModule("concurrent.futures")  # which imports `logging`

STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
"""Once this event is set, the run in this context ends at its next `check`."""

INTERRUPTED = "a while loop was interrupted"
"""Among a kernel's errors, this marks one that may never end unless its error flag is set."""


_SIGNALS = sorted(number for number in _signal.valid_signals() if number < 32)
_DEFERRED: ContextVar[DeferredSignals | None] = ContextVar("deferred", default=None)


class DeferredSignals:
    """In its `with` block, Python's signal handlers run only in `check`, and at the end.

    So an exception such as KeyboardInterrupt comes only where the code is ready for one.
    """

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._pending: list[tuple[int, Any]] = []
        self._is_open = False
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True):
                if callable(handler):
                    self._handlers[number] = handler
                    _signal.signal(number, self._defer)
        self._token, self._is_open = _DEFERRED.set(self), True

    def _defer(self, number: int, frame: Any) -> None:
        if self._is_open:
            self._pending.append((number, frame))
        else:  # a signal has kept the handler from being put back
            self._handlers[number](number, frame)

    def deliver(self) -> None:
        """Runs the handlers of the signals that have come."""
        while self._pending:
            number, frame = self._pending.pop(0)
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        _DEFERRED.reset(self._token)
        self._is_open = False
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._defer:  # or its handler has set another
                _signal.signal(number, handler)
        self.deliver()


def check() -> None:
    """Raises `CancelledError` if the current run has been cancelled, or what a signal raises."""
    if (deferred := _DEFERRED.get()) is not None:
        deferred.deliver()
    stop = STOP.get()
    if stop is not None and stop.is_set():
        raise futures.CancelledError
