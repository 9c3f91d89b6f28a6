"""How the library tells a trace about Python state, beyond what its guard records by itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import DType, as_dtype
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.kinds import is_constant
from jitnet.eager.guards.locations import Access, is_traced
from jitnet.eager.guards.state import OutsideState
from jitnet.lang.tracing import ACTIVE
from jitnet.lang.values import Value

T = TypeVar("T")


def _state() -> OutsideState | None:
    trace = ACTIVE.get()
    return trace.outside if trace is not None and isinstance(trace.outside, OutsideState) else None


def watch(read: Callable[[], T], key: Hashable = None) -> T:
    """`read()`. A plan that is being traced is used again only while that gives an equal result.

    It is for state that no guard sees, or that may change as long as `read` gives the same.
    Watches with the same `key` are one watch.
    """
    if (trace := ACTIVE.get()) is None:
        return read()
    value, locations = state.defer(read) if (state := _state()) else (read(), [])
    if locations is not None:
        trace.watches.setdefault(read if key is None else key, (read, value))
    return value


def pin(values: Iterable[Any]) -> None:
    """Has the trace's guard require these very objects, since its plan keeps them."""
    if state := _state():
        for value in values:
            state.pin(value)


def guard_as_roots(values: Iterable[Any]) -> None:
    """Guards what is read from objects that an earlier trace has pinned."""
    if state := _state():
        for value in values:
            if not is_constant(value) and not is_traced(value):
                state.track(value, getattr(value, "__name__", "a static"), None)


def attributes_of_type(owner: Any, kind: type[T]) -> list[tuple[str, T]]:
    """The attributes of `owner` that hold a `kind`. Of the others, only the types are guarded."""
    found = [(name, value) for name, value in vars(owner).items() if isinstance(value, kind)]
    state = _state()
    if state and (tracked := state.find(owner)) and (names := state.namespace(tracked)):
        state.read(state.location(names, Access.KEYS))
        state.read(state.location(names, Access.TYPES))
        for name, _ in found:
            state.load(state.location(names, Access.ITEM, name))
    return found


def after_each_call(action: Callable[[], object]) -> None:
    """Calls `action` now; or, inside a trace, after each run of its plan that succeeds."""
    if (trace := ACTIVE.get()) is None:
        action()
    else:
        trace.actions.append(action)


@dataclass(frozen=True, eq=False)
class _Setting:
    read: Callable[[], float]
    dtype: DType

    def _on(self, backend: Backend) -> Storage:
        return backend.write(np.array(self.read(), self.dtype))


def dynamic_scalar(
    read: Callable[[], float], dtype: DTypeLike = "float32", device: str = "cpu"
) -> Any:
    """The number `read()` as a 0-d tensor. A jitted function reads it again at each call."""
    setting, tensor = _Setting(read, as_dtype(dtype)), TensorBase._concrete
    if (trace := ACTIVE.get()) is None:
        return tensor._of_array(np.array(read(), setting.dtype), device)
    if state := _state():
        value, locations = state.defer(read)
        if not locations:  # the function has set it itself
            setting = _Setting(lambda: value, setting.dtype)
    return tensor(Value(trace.capture(setting, (), setting.dtype)), trace.device)
