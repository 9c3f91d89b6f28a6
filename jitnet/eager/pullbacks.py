"""The backward plans of one trace. They redo what they need of it, from its inputs alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.gradients.reverse import gradients
from jitnet.compiler.ir import Expr
from jitnet.compiler.nodes import Input, Node
from jitnet.compiler.pipeline import lower
from jitnet.compiler.sizes import Sizes
from jitnet.lang.tracing import LOCK, tracing
from jitnet.runtime.bounded import Bounded
from jitnet.runtime.plans import Binding, Plan


def storage_of(owner: Any, backend: Backend) -> Storage:
    """What a captured array, tensor or setting holds now."""
    return owner._on(backend) if hasattr(owner, "_on") else backend.write(owner)


@dataclass(eq=False)
class Backward:
    """The plan from the gradients of certain outputs."""

    plan: Plan
    seeded: tuple[int, ...]
    reached: list[int]
    """The inputs that get a gradient, in the order of the plan's outputs."""
    needed: set[int]
    """The inputs that it reads."""
    conditions: tuple[Expr, ...]
    captured: list[Any]


@dataclass(eq=False)
class Pullback:
    """A traced graph, kept for its gradients."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    tracked: Sequence[int]
    """The inputs that need gradients."""
    equalities: Sequence[Expr]
    backend: Backend
    _plans: list[Backward] = field(default_factory=list)
    _bindings: Bounded[Any, tuple[Backward, Binding]] = field(default_factory=lambda: Bounded(64))

    def bind(self, numbers: Sequence[int], seeded: tuple[int, ...]) -> tuple[Backward, Binding]:
        """The plan for the gradients of the outputs `seeded`, at the sizes `numbers`."""
        if found := self._bindings.recall((numbers, seeded)):
            return found
        with LOCK:
            sizes = Sizes(numbers)
            fitting = (
                b for b in self._plans if b.seeded == seeded and all(sizes.shape(b.conditions))
            )
            backward = next(fitting, None) or self._derive(numbers, seeded)
            found = backward, Binding(backward.plan, sizes)
        return self._bindings.remember((numbers, seeded), found)

    def _derive(self, numbers: Sequence[int], seeded: tuple[int, ...]) -> Backward:
        with tracing(numbers) as trace:  # a hand-written gradient is traced only now
            trace.guards.equalities += self.equalities
            given = [Input(self.outputs[n].shape, self.outputs[n].dtype) for n in seeded]
            seeds = [(self.outputs[n], seed) for n, seed in zip(seeded, given, strict=True)]
            found = gradients(seeds, [self.inputs[n] for n in self.tracked])
            reached = [n for n in self.tracked if self.inputs[n] in found]
            captured = trace.captured_inputs()
            results = [found[self.inputs[n]] for n in reached]
            program = lower([*self.inputs, *given, *captured], results, trace.guards)
            plan = Plan(program, self.backend)
        read = {node for launch in plan.launches for node in launch.operands}
        needed = {n for n, node in enumerate(program.inputs) if node in read}
        conditions = tuple(trace.guards.conditions)
        self._plans.append(
            Backward(plan, seeded, reached, needed, conditions, [*captured.values()])
        )
        return self._plans[-1]
