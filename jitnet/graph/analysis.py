"""Public graph analyses, as pure functions. Each takes a model, its graph, or a ModelProto."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from jitnet.graph.io.importer import read_graph
from jitnet.graph.ir.graph import CONTROL_FLOW, OnnxGraph, OnnxNode
from jitnet.graph.ir.subgraph import Subgraph, backward_slice


def _graph(source: Any) -> OnnxGraph:
    graph = getattr(source, "graph", source)
    return graph if isinstance(graph, OnnxGraph) else read_graph(source)


def _names(names: str | Iterable[str] | None, default: Iterable[Any]) -> tuple[str, ...]:
    if names is None:
        return tuple(info.name for info in default)
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


def execution_subgraph(
    graph: Any, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
) -> Subgraph:
    """Finds the nodes between the tensors `inputs` and `outputs`; by default, the graph's own."""
    graph = _graph(graph)
    fed, wanted = _names(inputs, graph.inputs), _names(outputs, graph.outputs)
    for name in (*fed, *wanted):
        graph.require(name)
    needed = backward_slice(wanted, {*fed, *graph.constants}, graph.producers, attrgetter("reads"))
    used = tuple(filter(set(needed.values()).__contains__, graph.nodes))
    # The order of the walk means nothing to a user, so these are listed by their last use.
    backwards = dict.fromkeys((*wanted, *(name for node in used[::-1] for name in node.reads)))
    missing = tuple(name for name in reversed(backwards) if name in needed and not needed[name])
    dynamic = next((n for n in used if is_control_flow(n) or is_dynamic_shape(n)), None)
    instead = tuple(name for name in dynamic.outputs if name in needed) if dynamic else ()
    return Subgraph(fed, wanted, used, missing, dynamic, instead)


def topological_order(graph: Any) -> list[OnnxNode]:
    """The nodes of a graph or subgraph, producers before consumers."""
    return list((graph if isinstance(graph, Subgraph) else _graph(graph)).nodes)


def live_until(graph: Any) -> dict[str, OnnxNode]:
    """Liveness: maps each intermediate tensor to the node after which it can be freed."""
    part = graph if isinstance(graph, Subgraph) else execution_subgraph(graph)
    kept, last = {"", *part.inputs, *part.outputs}, {}
    for node in part.nodes:
        last.update({name: node for name in node.reads if name in last})
        last.update({name: node for name in node.outputs if name not in kept})
    return last


def _op_type(node: Any) -> str:
    return node if isinstance(node, str) else str(node.op_type)


def is_control_flow(node: Any) -> bool:
    """Whether a node, or a node type, runs a subgraph."""
    return _op_type(node) in CONTROL_FLOW


def is_dynamic_shape(node: Any) -> bool:
    """Whether the shape of a node's result always depends on the data."""
    return _op_type(node) in ("NonZero", "NonMaxSuppression", "Unique", "Compress")


def is_hash_table(node: Any) -> bool:
    """Whether a node looks its input up in a table."""
    return _op_type(node) in ("LabelEncoder", "CategoryMapper")
