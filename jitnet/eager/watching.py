"""Python state that a jitted function depends on, and that may change between its calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.dtypes import DType, as_dtype
from jitnet.eager.base import TensorBase
from jitnet.lang.tracing import ACTIVE
from jitnet.lang.values import Value

T = TypeVar("T")


def watch(read: Callable[[], T], key: Hashable = None) -> T:
    """`read()`. A plan that is being traced is used again only while that gives an equal result.

    Watches with the same `key` are one watch.
    """
    value = read()
    if (trace := ACTIVE.get()) is not None:
        trace.watches.setdefault(read if key is None else key, (read, value))
    return value


def afterwards(action: Callable[[], object]) -> None:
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


def live(read: Callable[[], float], dtype: DTypeLike = "float32", device: str = "cpu") -> Any:
    """The number `read()` as a 0-d tensor. A jitted function reads it again at each call."""
    setting, tensor = _Setting(read, as_dtype(dtype)), TensorBase._concrete
    if (trace := ACTIVE.get()) is None:
        return tensor._of_array(np.array(read(), setting.dtype), device)
    return tensor(Value(trace.capture(setting, (), setting.dtype)), trace.device)
