"""The passes, in order."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.fusion import fuse
from jitnet.compiler.habits import Habits
from jitnet.compiler.layout import lay_out
from jitnet.compiler.nodes import Node
from jitnet.compiler.ordering import results_first
from jitnet.compiler.precision import narrowed
from jitnet.compiler.program import Graph, Step
from jitnet.compiler.simplification import simplify
from jitnet.compiler.sizes import Guards
from jitnet.compiler.slicing import by_items


def graph_of(inputs: Sequence[Node], outputs: Sequence[Node], guards: Guards) -> Graph:
    """What computes traced `outputs` from `inputs`, on any device, wherever `guards` hold."""
    operands, results = simplify(inputs, outputs, guards.solution())
    return Graph(tuple(operands), tuple(results))


def lower(graph: Graph, habits: Habits) -> tuple[Step, ...]:
    """The kernels that compute `graph` on a device with `habits`."""
    results = [node for node, _ in graph.outputs]
    steps = results_first(fuse(results, habits), set(results))
    return lay_out(by_items(narrowed(steps, results), results, habits), results, habits)
