"""The part of a graph between some tensors, as a graph of its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, TensorInfo


def pruned(graph: OnnxGraph, inputs: Iterable[str], outputs: Iterable[str]) -> OnnxGraph:
    """The graph from `inputs` to `outputs`, with those of its own inputs that are still needed."""
    part = execution_subgraph(graph, inputs, outputs)
    missing = set(part.missing_inputs)
    kept = [info.name for info in graph.inputs if info.name in missing]
    fed = tuple(map(graph.info, (*part.inputs, *kept)))
    fetched = tuple(graph.declared.get(name, TensorInfo(name)) for name in part.outputs)
    read = {name for node in part.nodes for name in node.reads}.union(part.outputs)
    read.difference_update(part.inputs)
    constants = {name: array for name, array in graph.constants.items() if name in read}
    given = frozenset(part.inputs)
    nodes = tuple(_without_outputs(node, given) for node in part.nodes)
    return OnnxGraph(nodes, fed, fetched, constants, graph.declared)


def _without_outputs(node: OnnxNode, names: frozenset[str]) -> OnnxNode:
    """`node`, no longer making those of `names` that are now fed."""
    if names.isdisjoint(node.outputs):
        return node
    return replace(node, outputs=tuple("" if name in names else name for name in node.outputs))
