"""Decides which frames of a trace are followed, as the interpreter's trace function."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from jitnet.eager.guards.attributes import Attributes
from jitnet.eager.guards.frames import Frames, ShadowFrame
from jitnet.eager.guards.kinds import Author, author_of, fields_of
from jitnet.eager.guards.state import OutsideState
from jitnet.lang.tracing import ACTIVE, Trace

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_INCIDENTAL = (
    "_find_and_load",
    ".__del__",
    ".__init__.<locals>.remove",
    ".__init__.<locals>._remove",
)
"""An import, a finalizer, and the callbacks of weak containers: none is a part of the function."""
_UNOBSERVED: set[CodeType] = set()
_OBSERVER: ContextVar[Observer | None] = ContextVar("observer", default=None)


def unobserved(function: F) -> F:
    """Hides a function of the library, and all that it calls, from the guards of a trace."""
    _UNOBSERVED.add(function.__code__)
    return function


@contextmanager
def observing(wanted: bool) -> Iterator[None]:
    """Turns the trace's observer off for a block of jitnet's own code, or on again within one.

    That changes no guard, but a trace function makes Python code several times slower.
    """
    observer = _OBSERVER.get()
    if observer is None or observer.is_on is wanted:
        yield
        return
    observer.switch()
    try:
        yield
    finally:
        observer.switch()


class Observer:
    """Gives a `ShadowFrame` to each frame that may read outside state."""

    def __init__(self, state: OutsideState, trace: Trace) -> None:
        self.frames = Frames(state)
        self.is_on = True
        self._trace = trace
        self._entered: set[tuple[CodeType, type]] = set()
        previous = sys.gettrace()
        is_ours = isinstance(getattr(previous, "__self__", None), Observer)
        self._debugger: Any = None if is_ours else previous
        """A debugger or a coverage tool, which goes on seeing the user's frames."""

    def run(self, function: Callable[[], T]) -> T:
        """Observes `function`. A debugger sees as many returns as calls, since it is one frame."""
        previous, token = sys.gettrace(), _OBSERVER.set(self)
        sys._getframe().f_trace_opcodes = True  # Python 3.12 must see this before settrace
        sys.settrace(self._on_call)
        try:
            return function()
        finally:
            _OBSERVER.reset(token)
            self.frames.is_complete &= sys.gettrace() == self._on_call  # breakpoint() replaces it
            if sys.gettrace() in (self._on_call, None):
                sys.settrace(previous)
            # A frame that switched observing off returned unseen. In a cycle with its shadow, it
            # would keep its callers' frames, and so this call's results, until a collection.
            while self.frames.running:
                self.frames.running.popitem()[0].f_trace = None

    def switch(self) -> None:
        """Turns it off if it is on, and on if it is off."""
        is_ours = sys.gettrace() == (self._on_call if self.is_on else None)
        self.frames.is_complete &= is_ours
        self.is_on = not self.is_on
        if is_ours:
            sys.settrace(self._on_call if self.is_on else None)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        author, frames = author_of(frame.f_globals.get("__name__")), self.frames
        if caller := frames.running.get(frame.f_back):  # type: ignore[arg-type]
            caller.enter(frame)
        if author is Author.CORE or frames.state.is_muted:
            return None
        if ACTIVE.get() is not self._trace and not (caller and ACTIVE.get() is None):
            return None  # another trace, or a helper of jitnet's eager code
        if frame.f_code in _UNOBSERVED or frame.f_code.co_qualname.endswith(_INCIDENTAL):
            frames.state.is_muted, frame.f_trace_lines = True, False
            return self._unmute
        if author is Author.STANDARD and not caller:
            return None
        debugger = None
        if self._debugger is not None and author is Author.USER:
            debugger = self._debugger(frame, event, arg)
            sys.settrace(self._on_call)  # coverage.py installs itself again when it is called
        if author is not Author.STANDARD:
            self._track_function(frame)
        frames.running[frame] = shadow = ShadowFrame(frames, frame, author is Author.USER, debugger)
        frame.f_trace, frame.f_trace_lines = shadow, debugger is not None
        frame.f_trace_opcodes = True
        return shadow

    def _unmute(self, frame: FrameType, event: str, arg: Any) -> Any:
        self.frames.state.is_muted = event != "return"
        return self._unmute

    def _track_function(self, frame: FrameType) -> None:
        """Finds the function of a frame that no attribute read has led to, such as `__call__`."""
        code, state = frame.f_code, self.frames.state
        kind = type(frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None)
        if (code, kind) in self._entered:
            return
        self._entered.add((code, kind))
        accesses = Attributes(state)
        for base in kind.__mro__:
            for name, member in list(vars(base).items()):
                if name.startswith("__") and _runs(member, code):
                    accesses.use(accesses.class_attribute(kind, name))
        is_tracked = code in state.closures or code in self.frames.nested
        if not is_tracked and set(code.co_freevars) - {"__class__"}:  # a callback from a registry
            for function in gc.get_referrers(code):
                if isinstance(function, FunctionType):
                    state.root(function, function.__name__)


def _runs(member: Any, code: CodeType) -> bool:
    """Whether the class attribute `member` is a function of `code`, or wraps one."""
    if isinstance(member, FunctionType):
        return member.__code__ is code
    return any(_runs(getattr(member, name), code) for name in fields_of(member))
