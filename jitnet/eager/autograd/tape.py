"""The tape: one entry for each eager call that gradients may later flow through."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitnet.compiler.ir.expr import serials

RECORDING: ContextVar[bool] = ContextVar("recording", default=True)


@contextmanager
def recording(enabled: bool) -> Iterator[None]:
    """Turns the recording of gradients on or off for a block."""
    token = RECORDING.set(enabled)
    try:
        yield
    finally:
        RECORDING.reset(token)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Stops recording, for a `with` block or, as a decorator, for a function."""
    return recording(False) if function is None else recording(False)(function)


@dataclass(eq=False, slots=True)
class TapeNode:
    """One call. It is newer than the calls that made its operands."""

    pull: Callable[[dict[int, Any]], Sequence[Any]] | None
    """From the gradients of some results to those of `parents`, as tensors or None. While
    recording is on, it goes on the tape itself. None once it has been freed."""
    parents: Sequence[Any]
    """For each operand that needs a gradient: where it was made, or the variable that it is."""
    device: str
    serial: int = field(default_factory=serials.__next__)


class Edge(NamedTuple):
    """The result `number` of an entry."""

    entry: TapeNode
    number: int
