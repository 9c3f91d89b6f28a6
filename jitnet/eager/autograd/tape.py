"""The autograd tape: one node for each eager call that gradients may flow through."""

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
    """One call, like PyTorch's `grad_fn`. Its serial is above those of its operands' nodes."""

    vjp: Callable[[dict[int, Any]], Sequence[Any]] | None
    """Maps the cotangents of some outputs to those of `parents`. While recording is on, it is
    recorded itself, for higher derivatives. None once it has been freed."""
    parents: Sequence[Any]
    """For each operand that needs a gradient: its `Edge`, or the Variable itself."""
    device: str
    serial: int = field(default_factory=serials.__next__)


class Edge(NamedTuple):
    """The output `number` of a tape node."""

    node: TapeNode
    number: int
