"""The tensor computation of one trace, and its lowering to plans."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import Backend
from jitnet.compiler.autodiff.reverse import dependents
from jitnet.compiler.ir.graph import Constant, Node
from jitnet.compiler.symbolic.shape_env import ShapeGuards
from jitnet.eager.autograd.vjp import Pullback
from jitnet.eager.guards.observation import Found
from jitnet.eager.jit.graph_breaks import Callback, placeholders, split_at_callbacks, substituted
from jitnet.lang.tracing import HostCall, Trace
from jitnet.runtime.plan import Plan

Handed: TypeAlias = tuple[int, int]
"""Names a value that crosses a graph break: which break, and which of its expensive ancestors."""


class Lowered(NamedTuple):
    """The plans of a program. Their inputs are the operands, `captured` and then `takes`."""

    callbacks: list[Callback]
    plan: Plan
    pullback: Pullback | None
    captured: list[Any]
    """The outside tensors and arrays that a call reads."""
    folded: dict[int, weakref.ref[Any]]
    """The captured tensors that are compiled in, by their positions in the guard's result."""
    takes: list[Handed]
    gives: list[int]
    """At a graph break: the expensive ancestors that follow the value read back, as outputs."""


@dataclass(frozen=True)
class TracedProgram:
    """A traced graph, in which everything captured is still an input."""

    backend: Backend
    operands: list[Node]
    captured: dict[Node, Any]
    outputs: list[Node]
    host_calls: list[HostCall]
    guards: ShapeGuards
    differentiable: list[int]
    """The outputs that go on the tape."""
    tracked: set[Node]
    """The inputs that need gradients."""
    available: dict[Node, Handed]
    """The values that the plans before a graph break can hand on."""
    offered: list[Node]
    """If it ends at a graph break: the values that it can hand on itself."""
    donors: dict[int, Node]
    """The outputs that may be computed in the memory of an input, each with that input."""
    gradients: tuple[int, ...]
    """The outputs that replace a Variable's gradient, and may take its memory."""

    def lower(self, folded: dict[int, Any], gives: Collection[int] = ()) -> Lowered:
        """Make plans in which the captured tensors `folded` are constants."""
        constants: dict[Node, Node] = {
            node: Constant(node.shape, node.dtype, folded[owner.position]._host())
            for node, owner in self.captured.items()
            if type(owner) is Found and owner.position in folded
        }
        captured = {node: owner for node, owner in self.captured.items() if node not in constants}
        inputs, pullback = [*self.operands, *captured], None
        if self.differentiable:
            tracked = [n for n, node in enumerate(inputs) if node in self.tracked]
            graph = inputs, substituted(constants, self.outputs), tracked, self.guards.equalities
            pullback = Pullback(*graph, self.backend, among=self.differentiable)
        outputs = [*self.outputs, *(self.offered[n] for n in gives)]
        taken = placeholders(self.available, outputs) if self.available else {}
        sent = [node for call in self.host_calls for node in call.sent]
        nodes = iter(substituted(constants | taken, [*sent, *outputs]))
        calls = [call._replace(sent=[next(nodes) for _ in call.sent]) for call in self.host_calls]
        inputs = [*inputs, *taken.values()]
        positions = {node: n for n, node in enumerate(inputs)}
        donations = {output: positions[node] for output, node in self.donors.items()}
        fields = {"donations": donations, "recycled": self.gradients}
        return Lowered(
            *split_at_callbacks(calls, self.guards, inputs, list(nodes), self.backend, **fields),
            pullback,
            list(captured.values()),
            {position: weakref.ref(tensor) for position, tensor in folded.items()},
            [self.available[node] for node in taken],
            list(gives),
        )


def gradient_flow(
    trace: Trace, results: Sequence[Node]
) -> tuple[list[int], set[Node], dict[int, str]]:
    """The results that go on the tape, the inputs that need gradients, and the refused results.

    A `backward()` inside the function has freed what it went through, so that has no history.
    """
    if not (trace.leaves and results):
        return [], set(), {}
    assigned = {id(key.target) for key, part in trace.writes if part == "value"}
    replaced = {node for node, owner in trace.leaves.items() if id(owner) in assigned}
    reached, freed, stale = (
        dependents(results, leaves) if leaves else ()
        for leaves in (trace.leaves, trace.freed, replaced)
    )
    differentiable, refusals = [], {}
    for number, node in enumerate(results):
        if node not in reached or node in freed:
            continue
        if trace.host_calls:
            refusals[number] = "it exchanges values with other ranks or with Python"
        elif node in stale:
            refusals[number] = "it also assigns to a Variable that this result depends on"
        else:
            differentiable.append(number)
    return differentiable, trace.leaves.keys() - replaced, refusals
