"""A model's graph as plain data, with nothing of protobuf left in it."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.errors import InputError, ModelError


@dataclass(frozen=True)
class TensorInfo:
    """What a model declares about a tensor. Whatever it leaves open is None."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    """A string names a dynamic axis."""
    sequence: bool = False
    """If set, the value is a list of such tensors."""
    optional: bool = False


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """One operation. An input or output that is left out has the empty name."""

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
        """Its type, behind its domain if it has one."""
        return f"{self.domain}::{self.op_type}" if self.domain else self.op_type

    @property
    def subgraphs(self) -> list[OnnxGraph]:
        """The branches or the body."""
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
    """Nodes in an order in which they can run, with the constants that they read."""

    nodes: tuple[OnnxNode, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    constants: Mapping[str, Array] = field(default_factory=dict)
    declared: Mapping[str, TensorInfo] = field(default_factory=dict)
    """What is known of inner tensors."""

    @cached_property
    def producers(self) -> dict[str, OnnxNode]:
        """The node that makes each tensor."""
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[OnnxNode]]:
        """The nodes that read each tensor."""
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
        """The tensors that it reads from the graphs around it."""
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
        """What a value that is fed as the tensor `name` must be like."""
        if name in self._inputs:
            return self._inputs[name]
        if name in self.constants:
            return TensorInfo(name, self.constants[name].dtype)
        # Exporters leave stale shapes on inner tensors, so only their types count.
        return replace(self.declared.get(name, TensorInfo(name)), shape=None)

    def require(self, name: str) -> None:
        """Refuses a name that is no tensor's."""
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
    """The names of some tensors, for a message."""
    return ", ".join(repr(info.name) for info in infos) or "none"


def given_inputs(node: OnnxNode) -> tuple[str, ...]:
    """The inputs of `node`, without those that are left out at the end."""
    count = max((n for n, name in enumerate(node.inputs, 1) if name), default=0)
    return node.inputs[:count]


def with_subgraphs(node: OnnxNode, change: Callable[[OnnxGraph], OnnxGraph]) -> OnnxNode:
    """`node`, with `change` made to its branches or its body."""
    changed = {k: change(v) for k, v in node.attributes.items() if isinstance(v, OnnxGraph)}
    return replace(node, attributes={**node.attributes, **changed}) if changed else node


def loop_header(body: OnnxGraph) -> list[tuple[int, ...]]:
    """The shapes of a round's number and condition: scalars, unless the body asks for vectors."""
    return [(1,) if info.shape == (1,) else () for info in body.inputs[:2]]


def sort_nodes(nodes: Sequence[OnnxNode], given: Collection[str] = ()) -> tuple[OnnxNode, ...]:
    """`nodes` with each after those that it reads, and otherwise in the order that they had."""
    maker: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in given or name in maker:
                raise ModelError(f"the tensor {name!r} is defined twice, last by {node}")
            maker[name] = number
    waiting = [{maker[name] for name in node.reads if name in maker} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for number, makers in enumerate(waiting):
        for earlier in makers:
            readers[earlier].append(number)
    ready, order = [number for number, makers in enumerate(waiting) if not makers], []
    while ready:
        number = heapq.heappop(ready)
        order.append(nodes[number])
        for reader in readers[number]:
            waiting[reader].remove(number)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        stuck = next(node for node, makers in zip(nodes, waiting, strict=True) if makers)
        raise ModelError(f"the graph has a cycle: {stuck} waits for one")
    return tuple(order)
