"""Complex-to-real lowering: running a graph with complex tensors as a graph of real ones.

A complex tensor's name comes to mean its real part, and each node that produces one is cloned for
the imaginary part. That is valid for nodes that only move data, and the others are refused.

    y = Transpose(z)  ->  y = Transpose(z); y#imag = Transpose(z#imag)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeAlias

from jitnet.compiler.ir.dtypes import PART_TYPES, Array
from jitnet.errors import UnsupportedError
from jitnet.graph.execution import validation
from jitnet.graph.execution.executor import Settings
from jitnet.graph.execution.prepared import PreparedRun
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, with_subgraphs
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.schemas import schema_of
from jitnet.graph.ops.resolver import is_control
from jitnet.graph.ops.scan import as_loops
from jitnet.graph.ops.scan_steps import DOMAIN
from jitnet.lang.complexes import PlanarComplex, as_complex
from jitnet.runtime.plan import Plans

_Names: TypeAlias = tuple[str, ...]
_REAL, _IMAGINARY = attrgetter("real"), attrgetter("imag")
_SHAPE_ONLY = frozenset({
    "OptionalHasElement", "RandomNormalLike", "RandomUniformLike", "SequenceLength", "Shape",
    "Size", "StepCount",
})  # fmt: skip
_MIXING = frozenset({"BitCast", "Gradient", "NonZero", "Unique"})
"""The node types that may take complex tensors by their schema, but need both parts at once."""


def _imag(name: str) -> str:
    return f"{name}#imag"


def _declared_complex(graph: OnnxGraph) -> set[str]:
    return {name for name, dtype in graph.boundary_types().items() if dtype in PART_TYPES}


def complex_names(graph: OnnxGraph) -> set[str]:
    """The complex tensors of `graph`. Raises UnsupportedError if a node cannot take one."""
    return _propagate(graph, set()) if any(map(_declared_complex, graph.all_graphs())) else set()


def _propagate(graph: OnnxGraph, given: Set[str]) -> set[str]:
    names = {*given, *_declared_complex(graph)}
    for node in (part for original in graph.nodes for part in as_loops(original)):
        names.update(filter(None, _complex_outputs(node, names)))
    return names


def _complex_outputs(node: OnnxNode, names: Set[str]) -> list[str]:
    if is_control(node):
        return [name for graph in node.subgraphs for name in _complex_results(node, graph, names)]
    reads = node.inputs[:1] if node.op_type == "AllSteps" else node.reads
    if node.op_type in _SHAPE_ONLY or names.isdisjoint(reads):
        return []
    if not _only_moves(node):
        raise UnsupportedError(f"{node} cannot take the complex {sorted(names & set(reads))}")
    return list(node.outputs)


def _complex_results(node: OnnxNode, graph: OnnxGraph, names: Set[str]) -> list[str]:
    """The outputs of an If or a Loop that are complex in its subgraph `graph`."""
    inputs = [info.name for info in graph.inputs]
    results = [info.name for info in graph.outputs[node.kind == "Loop" :]]  # after the condition
    given = {inner for outer, inner in zip(node.inputs, inputs, strict=False) if outer in names}
    given.update(name for name in graph.captured if name in names)
    while True:  # a list that starts empty is complex only from the second iteration on
        inside = _propagate(graph, given)
        states = {old for old, new in zip(inputs[2:], results, strict=False) if new in inside}
        if states <= inside:
            return [out for out, new in zip(node.outputs, results, strict=False) if new in inside]
        given |= states


def _only_moves(node: OnnxNode) -> bool:
    schema, attributes = schema_of(node), node.attributes
    if schema is None or node.op_type in _MIXING:
        return node.domain == DOMAIN
    allowed = (name for rule in schema.type_constraints for name in rule.allowed_type_strs)
    linear = attributes.get("reduction") not in ("mul", "max", "min")
    fills = attributes.get("extrapolation_value") or attributes.get("value")
    return linear and not fills and any("complex" in name for name in allowed)


def _part_of(graph: OnnxGraph, part: Callable[[Array], Array]) -> OnnxGraph:
    """`graph` with real types, and each complex constant replaced by `part` of it."""

    def real(info: TensorInfo) -> TensorInfo:
        return replace(info, dtype=PART_TYPES[info.dtype]) if info.dtype in PART_TYPES else info

    def taken(array: Array) -> Array:
        if array.dtype not in PART_TYPES:
            return array
        (copy := part(array).copy()).flags.writeable = False
        return copy

    return OnnxGraph(
        tuple(with_subgraphs(node, lambda inner: _part_of(inner, part)) for node in graph.nodes),
        tuple(map(real, graph.inputs)),
        tuple(map(real, graph.outputs)),
        {name: taken(array) for name, array in graph.constants.items()},
        {name: real(info) for name, info in graph.declared.items()},
    )


def _imag_node(node: OnnxNode, names: Set[str]) -> OnnxNode:
    """Clones `node` for imaginary parts. In its subgraphs they shadow the captured tensors."""

    def shadowed(graph: OnnxGraph) -> OnnxGraph:
        captured = (name for name in graph.captured if name in names)
        aliases = (OnnxNode("Identity", (_imag(name),), (name,), opset=21) for name in captured)
        return replace(graph, nodes=(*aliases, *graph.nodes))

    inputs = tuple(_imag(name) if name in names else name for name in node.inputs)
    outputs = tuple(_imag(name) if name in names else "" for name in node.outputs)
    return replace(with_subgraphs(node, shadowed), inputs=inputs, outputs=outputs)


def _lowered(graph: OnnxGraph, names: Set[str]) -> OnnxGraph:
    real, imaginary = _part_of(graph, _REAL), _part_of(graph, _IMAGINARY)

    def imag_infos(infos: Iterable[TensorInfo]) -> list[TensorInfo]:
        return [replace(info, name=_imag(info.name)) for info in infos if info.name in names]

    nodes = []
    for node, other in zip(real.nodes, imaginary.nodes, strict=True):
        nodes += [node] if names.isdisjoint(node.outputs) else [node, _imag_node(other, names)]
    constants = {_imag(name): array for name, array in imaginary.constants.items() if name in names}
    return OnnxGraph(
        tuple(nodes),
        # Only a tensor's own name is to be reported as missing.
        (*real.inputs, *(replace(info, optional=True) for info in imag_infos(real.inputs))),
        real.outputs,
        {**real.constants, **constants},
        {**real.declared, **{info.name: info for info in imag_infos(real.declared.values())}},
    )


def prepare_run(
    graph: OnnxGraph, fed: _Names, fetched: _Names | None, settings: Settings
) -> PreparedRun:
    """The callable from `fed` to `fetched`, with complex lowering if `graph` needs it."""
    return (_ComplexRun if complex_names(graph) else PreparedRun)(graph, fed, fetched, settings)


class _ComplexRun(PreparedRun):
    """Splits complex feeds into their parts, and joins the parts of complex fetches."""

    def __init__(
        self, graph: OnnxGraph, fed: _Names, fetched: _Names | None, settings: Settings
    ) -> None:
        self._original, self._complex = graph, complex_names(graph)
        outputs = (info.name for info in graph.outputs)
        self._fetched = tuple(dict.fromkeys(outputs if fetched is None else fetched))
        real = _lowered(graph, self._complex)
        settings = replace(settings, plans=None)  # saved runs have no complex feeds or fetches
        super().__init__(real, self._with_imag(fed), self._with_imag(self._fetched), settings)

    def _with_imag(self, names: _Names) -> _Names:
        return *names, *(_imag(name) for name in names if name in self._complex)

    def _split_all(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        parts = dict(inputs)
        for name in filter(self._complex.__contains__, inputs):
            parts[name], parts[_imag(name)] = _split(self._original.info(name), inputs[name])
        return parts

    def _join_all(self, results: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _joined(results[name], results.get(_imag(name))) for name in self._fetched}

    def run(self, inputs: Mapping[str, Any], as_tensors: bool = False) -> dict[str, Any]:
        return self._join_all(super().run(self._split_all(inputs), as_tensors))

    def plans(self, inputs: Mapping[str, Any], compiled: bool = False) -> Plans:
        return super().plans(self._split_all(inputs), compiled)

    def trace(self, inputs: Mapping[str, Any]) -> list[Any]:
        results = super().trace(self._split_all(inputs))
        pairs = zip(self._with_imag(self._fetched), results, strict=True)
        return list(self._join_all(dict(pairs)).values())


def _split(info: TensorInfo, value: Any) -> tuple[Any, Any]:
    if info.sequence and isinstance(value, list | tuple):
        pairs = [_split(TensorInfo(info.name, info.dtype), item) for item in value]
        return [real for real, _ in pairs], [imaginary for _, imaginary in pairs]
    z = value if isinstance(value, PlanarComplex) else validation.to_array(info, value)
    return (None, None) if z is None else (z.real, z.imag)


def _joined(real: Any, imaginary: Any) -> Any:
    if isinstance(imaginary, list):
        return list(map(as_complex, real, imaginary))
    return real if imaginary is None else as_complex(real, imaginary)
