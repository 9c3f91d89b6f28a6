"""The VJP cache of one trace. A backward plan rematerializes what it needs from the inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.autodiff.reverse import dependents, gradients
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Input, Node
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.autograd.tape import recording
from jitnet.eager.guards.observation import Observation, resolved
from jitnet.eager.guards.observer import observing
from jitnet.lang.tracing import Trace, tracing
from jitnet.runtime.plan import Executable
from jitnet.runtime.planning import plan_for
from jitnet.utils.lru import LRUCache

_MOST_PLANS = 32
_MOST_EXECUTABLES = 64


def storage_of(owner: Any, backend: Backend) -> Storage:
    """What a captured array, tensor or setting holds now."""
    return owner._on(backend) if hasattr(owner, "_on") else backend.write(owner)


class Backward:
    """The plan from the cotangents of the outputs `seeded` to those of the inputs `reached`.

    It takes the inputs of the forward plan, then those cotangents, then what it has captured.
    """

    def __init__(self, forward: Pullback, seeded: tuple[int, ...], trace: Trace) -> None:
        outputs = [forward.outputs[n] for n in seeded]
        seeds = [Input(output.shape, output.dtype) for output in outputs]
        leaves = [forward.inputs[n] for n in forward.tracked]
        observation = Observation(trace, ())
        derive = observing(False)(gradients)  # only hand-written gradients turn it on
        found = observation.run(lambda: derive(zip(outputs, seeds, strict=True), leaves))
        captured = trace.captured_inputs()
        self._owners = list(map(observation.owner_of, captured.values()))
        self._guard, found_now = observation.guard(replays_writes=False)
        self.first_captured = resolved(self._owners, found_now)
        self.seeded = seeded
        self.reached = [n for n in forward.tracked if forward.inputs[n] in found]
        self._inputs = [*forward.inputs, *seeds, *captured]
        self._outputs = [found[forward.inputs[n]] for n in self.reached]
        self._guards = trace.guards
        self._watches: list[tuple[Callable[[], Any], Any]] = list(trace.watches.values())
        self._pullbacks: dict[tuple[int, ...], Pullback] = {}
        self.plan = plan_for(self._inputs, self._outputs, trace.guards, forward.backend)
        self.needed = set(self.plan.data.used_inputs)
        """The inputs that it reads."""

    def captured(self) -> list[Any] | None:
        """What it has captured, if the state that hand-written gradients read is still the same."""
        found = self._guard.check()
        is_current = all(read() == value for read, value in self._watches)
        return resolved(self._owners, found) if isinstance(found, tuple) and is_current else None

    def fits(self, seeded: tuple[int, ...], sizes: ShapeEnv) -> bool:
        """Whether it is for these outputs and sizes."""
        return seeded == self.seeded and all(sizes.shape(self._guards.conditions))

    def pullback(self, tracked: tuple[int, ...]) -> Pullback:
        """Its own graph, for gradients of gradients."""
        if tracked not in self._pullbacks:
            graph = self._inputs, self._outputs, tracked, self._guards.equalities
            self._pullbacks[tracked] = Pullback(*graph, self.plan.backend)
        return self._pullbacks[tracked]


@dataclass(eq=False)
class Pullback:
    """A traced graph, from which backward plans are derived on demand."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    tracked: Sequence[int]
    """The inputs that need gradients."""
    equalities: Sequence[Expr]
    backend: Backend
    among: Collection[int] | None = None
    """The outputs that may have gradients, if not all."""
    _plans: list[Backward] = field(default_factory=list)
    _executables: LRUCache[Any, tuple[Backward, Executable]] = field(
        default_factory=lambda: LRUCache(_MOST_EXECUTABLES)
    )

    @cached_property
    def differentiable(self) -> Collection[int]:
        """The outputs that depend on a tracked input."""
        found = dependents(self.outputs, [self.inputs[n] for n in self.tracked])
        among = range(len(self.outputs)) if self.among is None else self.among
        return [n for n in among if self.outputs[n] in found]

    def bind(
        self, numbers: Sequence[int], seeded: tuple[int, ...]
    ) -> tuple[Backward, Executable, list[Any]]:
        """The plan for the gradients of the outputs `seeded`, and what it has captured."""
        bound = self._executables.lookup((numbers, seeded))
        if bound and (captured := bound[0].captured()) is not None:
            return *bound, captured
        sizes = ShapeEnv(numbers)
        for backward in self._plans:
            if backward.fits(seeded, sizes) and (captured := backward.captured()) is not None:
                break
        else:
            backward = self._derive(numbers, seeded)
            captured = backward.first_captured
        bound = backward, Executable(backward.plan, sizes)
        return *self._executables.put((numbers, seeded), bound), captured

    def _derive(self, numbers: Sequence[int], seeded: tuple[int, ...]) -> Backward:
        with tracing(numbers) as trace, recording(True):  # hand-written gradients are traced now
            trace.is_backward = True
            trace.guards.equalities += self.equalities
            backward = Backward(self, seeded, trace)
        self._plans = [*self._plans[1 - _MOST_PLANS :], backward]
        return backward
