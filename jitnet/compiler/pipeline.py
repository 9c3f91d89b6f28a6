"""The passes, in order."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Graph, Step
from jitnet.compiler.passes.batch_tiling import by_items
from jitnet.compiler.passes.canonicalize import simplify
from jitnet.compiler.passes.fusion.fuse import fuse
from jitnet.compiler.passes.launch_order import results_first
from jitnet.compiler.passes.layout import lay_out
from jitnet.compiler.passes.mixed_precision import narrowed
from jitnet.compiler.symbolic.shape_env import ShapeGuards
from jitnet.compiler.target import CostModel


def graph_of(inputs: Sequence[Node], outputs: Sequence[Node], guards: ShapeGuards) -> Graph:
    """What computes traced `outputs` from `inputs`, on any device, wherever `guards` hold."""
    operands, results = simplify(inputs, outputs, guards.solution())
    return Graph(tuple(operands), tuple(results))


def lower(graph: Graph, cost_model: CostModel) -> tuple[Step, ...]:
    """The kernels that compute `graph` on a device with `cost_model`."""
    results = [node for node, _ in graph.outputs]
    steps = results_first(fuse(results, cost_model), set(results))
    return lay_out(by_items(narrowed(steps, results), results, cost_model), results, cost_model)
