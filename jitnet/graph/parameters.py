"""The Variables that stand for a model's constants, and its graph with those as inputs."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import onnx

from jitnet.compiler.constants import drop_pages
from jitnet.compiler.dtypes import Array, is_float
from jitnet.eager.variables import Variable
from jitnet.graph.document import Document, stored_tensors
from jitnet.graph.keys import Keys
from jitnet.graph.roles import (
    Role,
    is_parameter,
    is_uniform,
    transposed_copies,
    uses_of_constants,
)
from jitnet.graph.structure import Graph, Node, TensorInfo
from jitnet.graph.training import SWITCHED, in_evaluation
from jitnet.identity import Identity

_VERSION = attrgetter("version")
_LARGEST_MERGED = 1 << 13  # elements; what starts out uniform is a bias or a norm's vector


@dataclass(frozen=True, eq=False)
class Weight:
    """What one constant of the file has become."""

    name: str
    """The name of the Variable. That is the file's, numbered if several graphs use it."""
    variable: Variable
    is_statistic: bool
    aliases: tuple[str, ...]
    """The constant's own name, and those of the nodes that read it."""
    transposed: bool = False
    """Whether the constant is a transposed copy of the Variable."""

    def array(self) -> Array:
        """The present elements, as the file lays them out."""
        array = self.variable.__array__()
        return array.T if self.transposed else array


class Store:
    """The weights of one loaded file. Models that are pruned from it share them."""

    def __init__(self, document: Document, graph: Graph, device: str, trains: bool) -> None:
        """Unless it `trains`, only running statistics can change."""
        self.document, self.trains = document, trains
        self._weights: dict[Identity, Weight] = {}
        kinds = {node.kind for inner in graph.all_graphs() for node in inner.nodes}
        if trains or "BatchNormalization" in kinds:
            self._find(graph, device)

    def weight(self, array: Array) -> Weight | None:
        """What has become of the constant `array`, unless it stays one."""
        return self._weights.get(Identity(array))

    def __deepcopy__(self, memo: dict[int, Any]) -> Store:
        """Only the Variables can change, so all else is shared."""
        store = copy.copy(self)
        store._weights = {
            key: replace(weight, variable=copy.deepcopy(weight.variable, memo))
            for key, weight in self._weights.items()
        }
        return store

    def _find(self, graph: Graph, device: str) -> None:
        uses, names = uses_of_constants(graph), _distinct_names(graph)
        tensors = stored_tensors(self.document.proto)
        stored = {Identity(self.document.array(tensor)): tensor.name for tensor in tensors}
        parameters = []
        for key, (name, own_name, array) in names.items():
            role, initializer = uses[key].role, stored.get(key) == own_name
            if key in stored and self.trains and is_parameter(array, role, initializer):
                parameters.append(array)
            elif key in stored and role is Role.STATISTIC and is_float(array.dtype):
                variable = Variable(array, requires_grad=False, device=device)
                self._weights[key] = Weight(name, variable, True, ())
        originals = {Identity(twin): original for twin, original in transposed_copies(parameters)}
        for array in parameters:
            name, own_name, _ = names[key := Identity(array)]
            aliases = own_name, *filter(None, uses[key].readers)
            if key in originals:
                original = self._weights[Identity(originals[key])]
                self._weights[key] = replace(original, aliases=aliases, transposed=True)
            else:
                self._weights[key] = Weight(name, Variable(array, device=device), False, aliases)
            drop_pages(array)


def _distinct_names(graph: Graph) -> dict[Identity, tuple[str, str, Array]]:
    """For each constant: a name that no other tensor has in any graph, its own, and its array."""
    graphs = list(graph.all_graphs())
    definitions = Counter(name for inner in graphs for name in inner.names)
    found: dict[Identity, tuple[str, str, Array]] = {}
    for number, inner in enumerate(graphs):
        for name, array in inner.constants.items():
            distinct = name if definitions[name] == 1 or inner is graph else f"{name}#{number}"
            found.setdefault(Identity(array), (distinct, name, array))
    return found


@dataclass(frozen=True)
class Lifted:
    """One model's share of a store."""

    original: Graph
    store: Store

    @cached_property
    def weights(self) -> list[Weight]:
        """Those that the graph reads."""
        arrays = (a for graph in self.original.all_graphs() for a in graph.constants.values())
        return list(dict.fromkeys(filter(None, map(self.store.weight, arrays))))

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """What to feed `graph`, besides the model's inputs."""
        return {weight.name: weight.variable for weight in self.weights}

    @cached_property
    def switches(self) -> frozenset[str]:
        """The types of its nodes that act otherwise in training."""
        kinds = (node.kind for graph in self.original.all_graphs() for node in graph.nodes)
        return frozenset(SWITCHED).intersection(kinds)

    @cached_property
    def keys(self) -> Keys:
        """What its random nodes draw from."""
        return Keys(self.graph)

    def varies(self) -> bool:
        """Whether the Variables must be read, since the file's constants will not do."""
        return self.store.trains or any(map(_VERSION, self.variables.values()))

    @cached_property
    def graph(self) -> Graph:
        """The graph in which each Variable is an input."""
        graph = self._without_weights(self.original)
        graph = in_evaluation(graph) if self.store.trains else graph
        fed = (TensorInfo(name, v.dtype, v.shape) for name, v in self.variables.items())
        return replace(graph, inputs=(*graph.inputs, *fed))

    def _without_weights(self, graph: Graph) -> Graph:
        constants, nodes = {}, []
        for name, array in graph.constants.items():
            if (weight := self.store.weight(array)) is None:
                constants[name] = array
            elif weight.name != name:
                kind = "Transpose" if weight.transposed else "Identity"
                nodes.append(Node(kind, (weight.name,), (name,), opset=21))
        nodes += (node.with_subgraphs(self._without_weights) for node in graph.nodes)
        return replace(graph, nodes=tuple(nodes), constants=constants)


def separate_merged(document: Document) -> None:
    """Gives back their own tensors to weights that an exporter merged for being equal.

    In an untrained network every norm's scale and variance is ones, and its shift and mean zeros.
    """
    graph = document.proto.graph
    uniform = {
        tensor.name: tensor
        for tensor in graph.initializer
        if (array := document.array(tensor)).ndim == 1
        and is_float(array.dtype)
        and array.size <= _LARGEST_MERGED
        and is_uniform(array)
    }
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if node.op_type == "Identity" and not node.domain and "".join(node.input) in uniform:
            _add_copy(graph, uniform[node.input[0]], node.output[0])
            del graph.node[position]
    readers = Counter(name for node in graph.node for name in node.input)
    for node in graph.node:
        for slot, name in enumerate(node.input if node.op_type == "BatchNormalization" else ()):
            if slot >= 3 and name in uniform and readers[name] > 1:
                readers[name] -= 1
                node.input[slot] = f"{node.output[0]}.running_{'mean' if slot == 3 else 'var'}"
                _add_copy(graph, uniform[name], node.input[slot])


def _add_copy(graph: onnx.GraphProto, tensor: onnx.TensorProto, name: str) -> None:
    graph.initializer.append(tensor)
    graph.initializer[-1].name = name
