"""Subgraph extraction: finding the part of a graph that lies between some tensors."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ir.interface import TensorInfo

N = TypeVar("N")


@dataclass(frozen=True)
class Subgraph:
    """The smallest part of a graph that computes `outputs` from `inputs`."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    """In topological order."""
    missing_inputs: tuple[str, ...]
    """The tensors that are needed, but are neither fed, constant nor computed."""
    dynamic_node: OnnxNode | None
    """The first node whose shapes or control flow depend on data."""
    sync_inputs: tuple[str, ...]
    """The tensors to feed instead, so that `dynamic_node` need not run."""


def backward_slice(
    outputs: Iterable[str],
    inputs: Container[str],
    producers: Mapping[str, N],
    reads: Callable[[N], Iterable[str]],
) -> dict[str, N | None]:
    """Maps `outputs` and all that they depend on to their producers, stopping short of `inputs`."""
    needed, pending = dict[str, N | None](), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed and name not in inputs:
            needed[name] = producer = producers.get(name)
            pending += () if producer is None else reads(producer)
    return needed


def as_graph(part: Subgraph, graph: OnnxGraph) -> OnnxGraph:
    """Makes `part` a graph of its own, keeping the inputs of `graph` that it still needs."""
    missing, given = set(part.missing_inputs), set(part.inputs)
    kept = [info.name for info in graph.inputs if info.name in missing]
    fed = tuple(map(graph.info, (*part.inputs, *kept)))
    fetched = tuple(graph.declared.get(name, TensorInfo(name)) for name in part.outputs)
    read = {name for node in part.nodes for name in node.reads}.union(part.outputs) - given
    constants = {name: array for name, array in graph.constants.items() if name in read}
    nodes = tuple(_without_outputs(node, given) for node in part.nodes)
    return OnnxGraph(nodes, fed, fetched, constants, graph.declared)


def _without_outputs(node: OnnxNode, names: set[str]) -> OnnxNode:
    if names.isdisjoint(node.outputs):
        return node
    return replace(node, outputs=tuple("" if name in names else name for name in node.outputs))
