"""Questions about a graph, as pure functions. Each takes a model, its graph, or a ModelProto."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jitnet.graph.io.importer import read_graph
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode


@dataclass(frozen=True)
class Subgraph:
    """The least part of a graph that computes `outputs` from `inputs`."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    """In an order in which they can run."""
    missing_inputs: tuple[str, ...]
    """What is needed, and is neither fed, constant nor computed."""
    dynamic_node: OnnxNode | None
    """The first node whose shapes or control flow depend on data."""
    sync_inputs: tuple[str, ...]
    """The tensors to feed instead, so that `dynamic_node` need not run."""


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
    """What must run between the tensors `inputs` and `outputs`; by default, the graph's own."""
    graph = _graph(graph)
    fed, wanted = _names(inputs, graph.inputs), _names(outputs, graph.outputs)
    for name in (*fed, *wanted):
        graph.require(name)
    given = {*fed, *graph.constants}
    needed, used = dict.fromkeys(name for name in wanted if name not in given), []
    for node in reversed(graph.nodes):
        if any(name in needed for name in node.outputs):
            used.append(node)
            needed.update((name, None) for name in node.reads if name not in given)
    used.reverse()
    missing = tuple(name for name in reversed(needed) if name not in graph.producers)
    dynamic = next((n for n in used if is_control_flow(n) or is_dynamic_shape(n)), None)
    instead = tuple(name for name in dynamic.outputs if name in needed) if dynamic else ()
    return Subgraph(fed, wanted, tuple(used), missing, dynamic, instead)


def topological_order(graph: Any) -> list[OnnxNode]:
    """The nodes of a graph or subgraph, each after all that it reads."""
    return list((graph if isinstance(graph, Subgraph) else _graph(graph)).nodes)


def live_until(graph: Any) -> dict[str, OnnxNode]:
    """For each inner tensor of a graph or subgraph, the node after which it can be freed."""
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
    return _op_type(node) in ("If", "Loop", "Scan", "SequenceMap")


def is_dynamic_shape(node: Any) -> bool:
    """Whether the shape of a node's result always depends on the data."""
    return _op_type(node) in ("NonZero", "NonMaxSuppression", "Unique", "Compress")


def is_hash_table(node: Any) -> bool:
    """Whether a node looks its input up in a table."""
    return _op_type(node) in ("LabelEncoder", "CategoryMapper")
