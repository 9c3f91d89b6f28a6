"""Parameter lifting: Variables for a model's weights, and its graph with those as inputs."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from jitnet.compiler.ir.dtypes import Array, is_float
from jitnet.eager.variables import Variable
from jitnet.graph.io.proto import ParsedModel, stored_tensors
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, with_subgraphs
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.training.infer_parameters import (
    Role,
    is_parameter,
    transposed_copies,
    uses_of_constants,
)
from jitnet.graph.training.modes import MODE_DEPENDENT, for_evaluation
from jitnet.graph.training.prng_keys import KeySource
from jitnet.graph.training.untying import Untied
from jitnet.utils.identity import IdentityKey
from jitnet.utils.memory import drop_pages

_VERSION = attrgetter("_version")


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant of the file that has become a Variable."""

    name: str
    """The file's name for it, with a number added if several graphs define that name."""
    variable: Variable
    is_statistic: bool = False
    aliases: tuple[str, ...] = ()
    """The constant's own name, and those of the nodes that read it."""
    transposed: bool = False
    """Whether the constant is a transposed copy of the Variable."""
    origin: str | None = None
    """The name of the weight that it was untied from."""

    def array(self) -> Array:
        """The current value, in the file's layout."""
        array = self.variable.__array__()
        return array.T if self.transposed else array


class ParameterStore:
    """The weights of one loaded file, shared by the models pruned from it."""

    def __init__(
        self, parsed: ParsedModel, graph: OnnxGraph, device: str, trains: bool, untied: list[Untied]
    ) -> None:
        """Unless `trains` is set, only running statistics become Variables."""
        self.parsed, self.trains = parsed, trains
        self._weights: dict[IdentityKey, Weight] = {}
        kinds = {node.kind for inner in graph.all_graphs() for node in inner.nodes}
        if trains or "BatchNormalization" in kinds:
            self._find(graph, device, untied)

    def weight(self, array: Array) -> Weight | None:
        """The weight made from the constant `array`; None if it stays a constant."""
        return self._weights.get(IdentityKey(array))

    def __deepcopy__(self, memo: dict[int, Any]) -> ParameterStore:
        """Only the Variables can change, so all else is shared."""
        store = copy.copy(self)
        store._weights = {
            key: replace(weight, variable=copy.deepcopy(weight.variable, memo))
            for key, weight in self._weights.items()
        }
        return store

    def _find(self, graph: OnnxGraph, device: str, untied: list[Untied]) -> None:
        uses, constants = uses_of_constants(graph), _constants(graph)
        tensors = stored_tensors(self.parsed.proto)
        stored = {IdentityKey(self.parsed.array(tensor)): tensor.name for tensor in tensors}
        parameters = []
        for key, (name, own_name, array) in constants.items():
            if key not in stored:  # it could not be saved
                continue
            role, initializer = uses[key].role, stored[key] == own_name
            if self.trains and is_parameter(array, role, initializer):
                parameters.append(array)
            elif role is Role.STATISTIC and is_float(array.dtype):
                variable = Variable(array, requires_grad=False, device=device)
                self._weights[key] = Weight(name, variable, is_statistic=True)
        originals = {IdentityKey(a): original for a, original in transposed_copies(parameters)}
        for key in map(IdentityKey, parameters):
            name, own_name, array = constants[key]
            aliases = own_name, *filter(None, uses[key].readers)
            if key in originals:
                original = self._weights[IdentityKey(originals[key])]
                self._weights[key] = replace(original, aliases=aliases, transposed=True)
            else:
                self._weights[key] = Weight(name, Variable(array, device=device), aliases=aliases)
            drop_pages(array)
        for pair in untied:
            key, origin = (IdentityKey(self.parsed.array(tensor)) for tensor in pair)
            if key in self._weights:
                self._weights[key] = replace(self._weights[key], origin=constants[origin].name)


class _Constant(NamedTuple):
    name: str
    """Unique across all graphs."""
    own_name: str
    array: Array


def _constants(graph: OnnxGraph) -> dict[IdentityKey, _Constant]:
    """The constants of `graph` and its subgraphs, each array once."""
    graphs = list(graph.all_graphs())
    definitions = Counter(name for inner in graphs for name in inner.names)
    found: dict[IdentityKey, _Constant] = {}
    for number, inner in enumerate(graphs):
        for name, array in inner.constants.items():
            distinct = name if definitions[name] == 1 or inner is graph else f"{name}#{number}"
            found.setdefault(IdentityKey(array), _Constant(distinct, name, array))
    return found


@dataclass(frozen=True)
class LiftedGraph:
    """One model's graph, with the weights of `store` that it reads lifted to inputs."""

    original: OnnxGraph
    store: ParameterStore

    @cached_property
    def weights(self) -> list[Weight]:
        arrays = (a for graph in self.original.all_graphs() for a in graph.constants.values())
        return list(dict.fromkeys(filter(None, map(self.store.weight, arrays))))

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The extra feeds of the lifted graph."""
        return {weight.name: weight.variable for weight in self.weights}

    @cached_property
    def mode_dependent(self) -> frozenset[str]:
        """The types of its nodes that behave differently in training."""
        kinds = (node.kind for graph in self.original.all_graphs() for node in graph.nodes)
        return frozenset(MODE_DEPENDENT).intersection(kinds)

    @cached_property
    def keys(self) -> KeySource:
        return KeySource(self.graph)

    def reads_variables(self) -> bool:
        """Whether the Variables may differ from the file's constants, and so must be read."""
        return self.store.trains or any(map(_VERSION, self.variables.values()))

    @cached_property
    def graph(self) -> OnnxGraph:
        """The lifted graph, in which each Variable is an input."""
        graph = self._without_weights(self.original)
        graph = for_evaluation(graph) if self.store.trains else graph
        fed = (TensorInfo(name, v.dtype, v.shape) for name, v in self.variables.items())
        return replace(graph, inputs=(*graph.inputs, *fed))

    def _without_weights(self, graph: OnnxGraph) -> OnnxGraph:
        constants, nodes = {}, []
        for name, array in graph.constants.items():
            if (weight := self.store.weight(array)) is None:
                constants[name] = array
            elif weight.name != name:
                kind = "Transpose" if weight.transposed else "Identity"
                nodes.append(OnnxNode(kind, (weight.name,), (name,), opset=21))
        nodes += (with_subgraphs(node, self._without_weights) for node in graph.nodes)
        return replace(graph, nodes=tuple(nodes), constants=constants)
