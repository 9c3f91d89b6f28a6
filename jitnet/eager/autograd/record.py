"""Adds a call that has just run to the tape, with its inputs saved for the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from jitnet.backends.protocol import Backend, Storage
from jitnet.eager.autograd.tape import RECORDING, TapeNode
from jitnet.eager.autograd.vjp import Pullback, storage_of
from jitnet.eager.base import TensorBase
from jitnet.errors import GradientError


class _Saved(NamedTuple):
    """One input of a call, as it was then."""

    storage: Storage
    parent: Any
    """Where its gradient goes: an earlier call's result, a variable, or None."""
    version: int | None
    """That of `parent`, if it is a variable."""


@dataclass(slots=True)
class RecordedCall:
    """A call on the tape. Calling it gives its inputs' cotangents from its outputs'."""

    pullback: Pullback
    numbers: Sequence[int]
    inputs: list[_Saved]

    def __call__(self, seeds: dict[int, TensorBase]) -> list[TensorBase | None]:
        return _vjp(self.pullback, self.numbers, self.inputs, seeds)


def record(
    pullback: Pullback, numbers: Sequence[int], owners: Sequence[Any], results: Sequence[TensorBase]
) -> None:
    """Link `results` on the tape to `owners`: the tensors and arrays behind the call's inputs."""
    _add_node(pullback, numbers, [_saved(owner, pullback.backend) for owner in owners], results)


def refuse_gradient(result: TensorBase, reason: str) -> None:
    """Makes a backward pass that reaches `result` raise, rather than miss a gradient."""

    def vjp(seeds: dict[int, TensorBase]) -> NoReturn:
        raise GradientError(
            f"backward() cannot go through this jitted function, because {reason}: do that "
            "outside the function, or call backward() inside it"
        )

    result._link(TapeNode(vjp, (), result.device))


def _saved(owner: Any, backend: Backend) -> _Saved:
    storage = storage_of(owner, backend)
    if not isinstance(owner, TensorBase):
        return _Saved(storage.copy(), None, None)  # an array may change before backward runs
    parent = (owner._edge or owner) if owner._tracked else None
    version = getattr(parent, "_version", None)
    return _Saved(storage.copy() if owner._shared else storage, parent, version)


def _add_node(
    pullback: Pullback, numbers: Sequence[int], inputs: list[_Saved], results: Sequence[TensorBase]
) -> None:
    vjp = RecordedCall(pullback, numbers, inputs)
    node = TapeNode(vjp, [inputs[n].parent for n in pullback.tracked], results[0].device)
    for number in pullback.differentiable:
        results[number]._link(node, number)


def _vjp(
    pullback: Pullback, numbers: Sequence[int], inputs: list[_Saved], seeds: dict[int, TensorBase]
) -> list[TensorBase | None]:
    """Run the backward plan of one call. It goes on the tape too, while recording is on."""
    backward, executable, captured = pullback.bind(numbers, tuple(sorted(seeds)))
    for n in backward.needed.intersection(pullback.tracked):
        _, parent, version = inputs[n]
        if version is not None and parent._version != version:
            raise overwritten(parent)
    given = [*(seeds[n] for n in backward.seeded), *captured]
    inputs = inputs + [_saved(owner, pullback.backend) for owner in given]
    outputs = executable([saved.storage for saved in inputs])
    cotangents = [TensorBase._concrete(output, given[0].device) for output in outputs]
    if cotangents and RECORDING.get():
        tracked = tuple(n for n, saved in enumerate(inputs) if saved.parent is not None)
        _add_node(backward.pullback(tracked), numbers, inputs, cotangents)
    by_input = dict(zip(backward.reached, cotangents, strict=True))
    return [by_input.get(n) for n in pullback.tracked]


def overwritten(variable: TensorBase) -> GradientError:
    """The error for a variable that was assigned to too early."""
    return GradientError(
        f"backward needs the value that a variable of shape {variable.shape} had, but it has been "
        "overwritten since; call backward() before assign() or the optimizer's step()"
    )
