"""The ONNX graph IR: immutable nodes and graphs, independent of protobuf."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.errors import InputError, ModelError
from jitnet.graph.ir.interface import TensorInfo

CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One operation. An omitted optional input or output has the empty name."""

    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    name: str = ""
    domain: str = ""
    opset: int = 13

    @property
    def label(self) -> str:
        """The node's name, or else that of its first output."""
        return self.name or next(filter(None, self.outputs), "")

    @property
    def kind(self) -> str:
        """The op type, qualified as "domain::Type" outside the default domain."""
        return f"{self.domain}::{self.op_type}" if self.domain else self.op_type

    @property
    def subgraphs(self) -> list[OnnxGraph]:
        return [value for value in self.attributes.values() if isinstance(value, OnnxGraph)]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and the outer values that its subgraphs capture."""
        captured = (name for graph in self.subgraphs for name in graph.captured)
        return tuple(name for name in dict.fromkeys((*self.inputs, *captured)) if name)

    def __str__(self) -> str:
        return f"{self.op_type} node {self.label!r}"


@dataclass(frozen=True, eq=False, repr=False)
class OnnxGraph:
    """Nodes in topological order, with the constants that they read."""

    nodes: tuple[OnnxNode, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    constants: Mapping[str, Array] = field(default_factory=dict)
    declared: Mapping[str, TensorInfo] = field(default_factory=dict)
    """The declared types, those of intermediate tensors included."""

    @cached_property
    def producers(self) -> dict[str, OnnxNode]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[OnnxNode]]:
        consumers: dict[str, list[OnnxNode]] = {}
        for node in self.nodes:
            for name in node.reads:
                consumers.setdefault(name, []).append(node)
        return consumers

    @cached_property
    def names(self) -> frozenset[str]:
        """Every tensor that the graph itself defines."""
        return frozenset((*self.producers, *self.constants, *(info.name for info in self.inputs)))

    @cached_property
    def captured(self) -> Collection[str]:
        """Its free variables: the tensors that it reads from enclosing graphs."""
        read = [name for node in self.nodes for name in node.reads]
        read += [info.name for info in self.outputs]
        return dict.fromkeys(name for name in read if name not in self.names)

    @cached_property
    def labels(self) -> frozenset[str]:
        """The names of all tensors and nodes, those in nested graphs included."""
        graphs = list(self.all_graphs())
        named = {node.name for graph in graphs for node in graph.nodes if node.name}
        return frozenset(named.union(*(graph.names for graph in graphs)))

    @cached_property
    def _inputs(self) -> dict[str, TensorInfo]:
        return {info.name: info for info in self.inputs}

    def info(self, name: str) -> TensorInfo:
        """The declaration that a value fed as the tensor `name` must match."""
        if name in self._inputs:
            return self._inputs[name]
        if name in self.constants:
            return TensorInfo(name, self.constants[name].dtype)
        # Exporters leave stale shapes on inner tensors, so only their types count.
        return replace(self.declared.get(name, TensorInfo(name)), shape=None)

    def boundary_types(self) -> dict[str, DType]:
        """The element types of its inputs, outputs and constants, where they are declared."""
        types = {info.name: info.dtype for info in (*self.inputs, *self.outputs)}
        types |= {name: array.dtype for name, array in self.constants.items()}
        return {name: dtype for name, dtype in types.items() if dtype is not None}

    def require(self, name: str) -> None:
        """Raises InputError unless `name` is a tensor of the graph."""
        if name not in self.names and name not in self.captured:
            raise InputError(
                f"the model has no tensor {name!r}; its inputs are {quoted_names(self.inputs)}, "
                f"and its outputs {quoted_names(self.outputs)}"
            )

    def all_graphs(self) -> Iterator[OnnxGraph]:
        """This graph, and those nested in it."""
        pending = [self]
        while pending:
            yield (graph := pending.pop())
            pending += [inner for node in graph.nodes for inner in node.subgraphs]

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"


def quoted_names(infos: Sequence[TensorInfo]) -> str:
    """Formats the tensors' names for an error message."""
    return ", ".join(repr(info.name) for info in infos) or "none"


def given_inputs(node: OnnxNode) -> tuple[str, ...]:
    """The inputs of `node`, without trailing omitted ones."""
    count = max((n for n, name in enumerate(node.inputs, 1) if name), default=0)
    return node.inputs[:count]


def with_subgraphs(node: OnnxNode, change: Callable[[OnnxGraph], OnnxGraph]) -> OnnxNode:
    """Returns `node` with `change` applied to each of its subgraphs."""
    changed = {k: change(v) for k, v in node.attributes.items() if isinstance(v, OnnxGraph)}
    return replace(node, attributes={**node.attributes, **changed}) if changed else node


def loop_header(body: OnnxGraph) -> list[tuple[int, ...]]:
    """Shapes of a Loop body's iteration number and condition: (), unless declared as (1,)."""
    return [(1,) if info.shape == (1,) else () for info in body.inputs[:2]]


def sort_nodes(nodes: Sequence[OnnxNode], given: Collection[str] = ()) -> tuple[OnnxNode, ...]:
    """Stable topological sort. Raises ModelError for a cycle or a tensor defined twice."""
    producer: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in given or name in producer:
                raise ModelError(f"the tensor {name!r} is defined twice, last by {node}")
            producer[name] = number
    waiting = [{producer[name] for name in node.reads if name in producer} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for number, producers in enumerate(waiting):
        for earlier in producers:
            readers[earlier].append(number)
    ready, order = [number for number, producers in enumerate(waiting) if not producers], []
    while ready:
        number = heapq.heappop(ready)
        order.append(nodes[number])
        for reader in readers[number]:
            waiting[reader].remove(number)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        stuck = next(node for node, producers in zip(nodes, waiting, strict=True) if producers)
        raise ModelError(f"the graph has a cycle: {stuck} waits for one")
    return tuple(order)
