"""Adds a call that has just run to the tape, with its inputs saved for the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from jitnet.backends.protocol import Backend, Storage
from jitnet.eager.autograd.tape import RECORDING, Edge, TapeNode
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


def record(
    pullback: Pullback, numbers: Sequence[int], owners: Sequence[Any], results: Sequence[TensorBase]
) -> None:
    """Link `results` on the tape to `owners`: the tensors and arrays behind the call's inputs."""
    _Call(pullback, numbers, [_saved(owner, pullback.backend) for owner in owners]).enter(results)


def refuse_gradient(result: TensorBase, reason: str) -> None:
    """Makes a backward pass that reaches `result` raise, rather than miss a gradient."""

    def vjp(seeds: dict[int, TensorBase]) -> NoReturn:
        raise GradientError(
            f"backward() cannot go through this jitted function, because {reason}: do that "
            "outside the function, or call backward() inside it"
        )

    result._edge, result._tracked = Edge(TapeNode(vjp, (), result.device), 0), True


def _saved(owner: Any, backend: Backend) -> _Saved:
    storage = storage_of(owner, backend)
    if not isinstance(owner, TensorBase):
        return _Saved(storage.copy(), None, None)  # an array may change before backward runs
    parent = (owner._edge or owner) if owner._tracked else None
    version = getattr(parent, "_version", None)
    return _Saved(storage.copy() if owner._shared else storage, parent, version)


@dataclass(eq=False, slots=True)
class _Call:
    """All that the backward pass keeps of one call."""

    pullback: Pullback
    numbers: Sequence[int]
    inputs: list[_Saved]

    def enter(self, results: Sequence[TensorBase]) -> None:
        parents = [self.inputs[n].parent for n in self.pullback.tracked]
        entry = TapeNode(self.vjp, parents, results[0].device)
        for number in self.pullback.differentiable:
            results[number]._edge, results[number]._tracked = Edge(entry, number), True

    def vjp(self, seeds: dict[int, TensorBase]) -> list[TensorBase | None]:
        backward, executable, captured = self.pullback.bind(self.numbers, tuple(sorted(seeds)))
        for n in backward.needed.intersection(self.pullback.tracked):
            _, parent, version = self.inputs[n]
            if version is not None and parent._version != version:
                raise overwritten(parent)
        given = [*(seeds[n] for n in backward.seeded), *captured]
        inputs = self.inputs + [_saved(owner, self.pullback.backend) for owner in given]
        outputs = executable([saved.storage for saved in inputs])
        cotangents = [TensorBase._concrete(output, given[0].device) for output in outputs]
        if cotangents and RECORDING.get():
            tracked = tuple(n for n, saved in enumerate(inputs) if saved.parent is not None)
            _Call(backward.pullback(tracked), self.numbers, inputs).enter(cotangents)
        by_input = dict(zip(backward.reached, cotangents, strict=True))
        return [by_input.get(n) for n in self.pullback.tracked]


def overwritten(variable: TensorBase) -> GradientError:
    """The error for a variable that was assigned to too early."""
    return GradientError(
        f"backward needs the value that a variable of shape {variable.shape} had, but it has been "
        "overwritten since; call backward() before assign() or the optimizer's step()"
    )
