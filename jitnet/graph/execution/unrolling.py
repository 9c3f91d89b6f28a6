"""Unrolling an ONNX Loop that must be part of a trace, and cannot be one `Loop` node."""

from __future__ import annotations

from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.graph import Node, ancestors
from jitnet.graph.execution.interpreter import run_loop
from jitnet.graph.execution.tracer import Irregular, Tracer, nested_graphs
from jitnet.graph.io.tensors import empty_stack
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, loop_header
from jitnet.graph.ir.interface import TensorInfo
from jitnet.kernels.movement import stack
from jitnet.lang.tracing import current
from jitnet.lang.values import node_of


class UnrollingTracer(Tracer):
    """Traces a whole graph under `jit` or for gradients, where no node can be interpreted."""

    def _suits_cond(self, node: OnnxNode) -> bool:
        if _loses_gradient(node) or not super()._suits_cond(node):
            return False
        # A weight of the untaken branch must get no gradient: at zero, an optimizer would move it.
        tracked = {leaf for leaf, tensor in current().leaves.items() if tensor is not None}
        return not tracked or not tracked & self._read_by_one(*node.subgraphs)

    def _read_by_one(self, *branches: OnnxGraph) -> set[Node]:
        reads = ([self[name] for name in branch.captured] for branch in branches)
        first, second = (ancestors(node_of(x) for x in own if x is not None) for own in reads)
        return {*first} ^ {*second}

    def _loop(self, node: OnnxNode) -> list[Any]:
        try:
            return self._unrolled(node) if _loses_gradient(node) else super()._loop(node)
        except Irregular:
            return self._unrolled(node)

    def _unrolled(self, node: OnnxNode) -> list[Any]:
        body: OnnxGraph = node.attributes["body"]

        def step(k: int, states: list[Any]) -> list[Any]:
            header = map(np.full, loop_header(body), (k, True))
            return self._graph(body, [*map(jl.constant, header), *states])

        inputs = [self[name] for name in node.inputs]
        return run_loop(body, inputs, lambda x, _: jl.known(x)[0], step, _stacked)


def _loses_gradient(node: OnnxNode) -> bool:
    """Whether tracing an If in or at `node` would leave a loop nested, and so with no VJP."""
    inside = {inner.kind for graph in nested_graphs(node) for inner in graph.nodes}
    return bool(current().leaves and inside & {"Loop", "Scan"}) and "If" in {node.kind, *inside}


def _stacked(declared: TensorInfo, outputs: list[jl.Value]) -> jl.Value:
    return stack(outputs) if outputs else jl.constant(empty_stack(declared))
