"""Op resolution: find each node's converter, and report all unsupported nodes at load time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

import onnx

from jitnet.errors import ArgumentError, JitnetError, ModelError, UnsupportedError
from jitnet.graph.ir.graph import CONTROL_FLOW, OnnxGraph, OnnxNode, given_inputs
from jitnet.graph.ir.schemas import attribute_mismatches, schema_of
from jitnet.graph.ir.values import has_strings, is_supported
from jitnet.graph.ops import registry
from jitnet.graph.ops.contrib.fused import MICROSOFT
from jitnet.graph.ops.host_op import HostOp
from jitnet.graph.ops.optimizers import TRAINING
from jitnet.graph.ops.registry import Converter
from jitnet.graph.ops.scan import as_loops
from jitnet.graph.ops.string_tables import ML, with_lookups

OLDEST_OPSET = 7
_REVIEWED = {"": 29, ML: 5, "ai.onnx.preview": 1, TRAINING: 1, MICROSOFT: 1}
"""For each domain, the newest opset whose definitions the converters follow."""
_INSTALLED = {"": onnx.defs.onnx_opset_version(), ML: onnx.defs.onnx_ml_opset_version()}
# A later opset may redefine any node, and an older onnx lacks the schemas to check nodes by.
NEWEST_OPSETS = {domain: min(n, _INSTALLED.get(domain, n)) for domain, n in _REVIEWED.items()}
NEWEST_OPSET = NEWEST_OPSETS[""]

_MALFORMED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
"""The exceptions that a converter raises on malformed inputs or attributes."""

_STRING = onnx.TensorProto.STRING


def is_control(node: OnnxNode) -> bool:
    """Whether the tracer or the executor runs `node` itself, with no converter."""
    return node.kind in ("If", "Loop")


def is_too_new(node: OnnxNode) -> bool:
    """Whether `node` is of a known domain, at an opset later than the newest supported."""
    return node.opset > NEWEST_OPSETS.get(node.domain, node.opset)


@contextmanager
def error_context(node: OnnxNode) -> Iterator[None]:
    """Re-raise errors from the block with `node` named in their message."""
    try:
        yield
    except JitnetError as error:
        raise type(error)(f"in {node}: {error}") from error.__cause__
    except _MALFORMED as error:
        raise ModelError(f"{node} is malformed: {type(error).__name__}: {error}") from error


def named_results(node: OnnxNode, results: Sequence[Any]) -> dict[str, Any]:
    """Map the node's outputs to `results`, which must cover every output that it names."""
    if any(node.outputs[len(results) :]):
        raise ModelError(f"{node} names {len(node.outputs)} outputs; it has {len(results)}")
    return dict(zip(node.outputs, results, strict=False))


class Converters:
    """Resolves nodes to converters. A user's custom ops override the built-in ones."""

    def __init__(self, custom: Mapping[str, Callable[..., Any]]) -> None:
        self._custom: dict[str, Converter] = {}
        for name, op in custom.items():
            kind = name.removeprefix("ai.onnx::").removeprefix("::")
            if not callable(op):
                raise ArgumentError(f"ops[{name!r}] must be an op, not a {type(op).__name__}")
            if kind in CONTROL_FLOW:
                raise ArgumentError(f"an op cannot replace {kind}, which runs subgraphs")
            self._custom[kind] = Converter(op, lenient=True)

    def is_custom(self, node: OnnxNode) -> bool:
        """Whether the user supplied the op for `node`."""
        return node.kind in self._custom

    def find(self, node: OnnxNode) -> Converter | None:
        """The converter for `node`, or None."""
        opset = node.opset if node.domain else max(node.opset, OLDEST_OPSET)
        return self._custom.get(node.kind) or registry.find(node.domain, node.op_type, opset)

    def host_function(self, node: OnnxNode) -> Callable[..., Any] | None:
        """The numpy function that computes `node`, if it is a host op."""
        converter = self.find(node)
        function = converter and converter.function
        return function.run if isinstance(function, HostOp) else None

    def desugar(self, node: OnnxNode) -> list[OnnxNode]:
        """Rewrite Scan and SequenceMap as Loop, and split string tables off as Lookup nodes."""
        if self.is_custom(node):
            return [node]
        return [part for loop in as_loops(node) for part in with_lookups(loop)]

    def needs_host(self, node: OnnxNode) -> bool:
        """Whether `node` or one inside it needs the host, even if all its inputs are numbers."""
        if self.host_function(node) or (node.kind == "Cast" and node.attributes["to"] == _STRING):
            return True
        return any(
            any(map(has_strings, graph.constants.values()))
            or any(self.needs_host(part) for inner in graph.nodes for part in self.desugar(inner))
            for graph in node.subgraphs
        )

    def fits(self, node: OnnxNode) -> bool:
        """Whether a converter or the executor accepts the inputs and attributes of `node`."""
        if node.kind in CONTROL_FLOW or node.kind == "Constant":
            return True
        converter = self.find(node)
        return converter is not None and not any(_mismatches(node, converter))

    def check(self, graph: OnnxGraph) -> None:
        """Raise one `UnsupportedError` that lists everything unsupported in `graph`."""
        problems: defaultdict[str, list[str]] = defaultdict(list)
        for inner in graph.all_graphs():
            for node in inner.nodes:
                for problem in self._problems(node):
                    problems[problem].append(node.label)
            for name, dtype in inner.boundary_types().items():
                if not is_supported(dtype):
                    problems[f"the element type {dtype.name}"].append(name)
        if problems:
            lines = "".join(f"\n  {what} ({_locations(names)})" for what, names in problems.items())
            raise UnsupportedError(f"jitnet does not support all that this model uses:{lines}")

    def _problems(self, node: OnnxNode) -> Iterator[str]:
        if is_too_new(node) and not self.is_custom(node):
            newest = NEWEST_OPSETS[node.domain]
            yield f"{node.kind} at opset {node.opset}, newer than the latest supported, {newest}"
        elif not node.domain and not self.is_custom(node) and _is_outdated(node):
            yield f"{node.kind} at opset {node.opset}, outside {OLDEST_OPSET} to {NEWEST_OPSET}"
        elif node.kind in CONTROL_FLOW:
            yield from (f"{node.kind} {mismatch}" for mismatch in _control_mismatches(node))
        elif converter := self.find(node):
            mismatches = [*_mismatches(node, converter), *_unknown_choices(node, converter)]
            if not mismatches and not self.is_custom(node):
                mismatches = _table_mismatches(node)
            yield from (f"{node.kind} {mismatch}" for mismatch in mismatches)
        else:
            yield f"the operator {node.kind} at opset {node.opset}"


def _is_outdated(node: OnnxNode) -> bool:
    """Whether the node's opset is below the oldest supported one, and its definition differs."""
    if node.opset >= OLDEST_OPSET:
        return False
    schema = schema_of(node, OLDEST_OPSET)
    return schema is None or schema.since_version > node.opset


def _locations(names: list[str]) -> str:
    return f"at {names[0]!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _mismatches(node: OnnxNode, converter: Converter) -> Iterator[str]:
    """Where the node's inputs and attributes differ from the converter's parameters."""
    parameters, given = converter.parameters.values(), len(given_inputs(node))
    kinds = {parameter.kind for parameter in parameters}
    positional = [p for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    if given > len(positional) and Parameter.VAR_POSITIONAL not in kinds:
        yield f"with {given} inputs"
    keywords, unfilled = [p for p in parameters if p.kind == p.KEYWORD_ONLY], positional[given:]
    if Parameter.VAR_KEYWORD not in kinds:
        taken = {p.name for p in (keywords + unfilled if converter.lenient else keywords)}
        yield from (f"with the attribute {name!r}" for name in node.attributes if name not in taken)
    for p in unfilled + keywords:
        if p.default is p.empty and p.name not in node.attributes and p.name != "outputs":
            yield f"without its {'attribute' if p.kind == p.KEYWORD_ONLY else 'input'} {p.name!r}"


def _unknown_choices(node: OnnxNode, converter: Converter) -> Iterator[str]:
    for name, value in node.attributes.items():
        if name in converter.choices:
            items = value if isinstance(value, list) else [value]
            known = converter.choices[name]
            unknown = (x for x in items if not isinstance(x, int | float | str) or x not in known)
            yield from (f"with {name}={x!r}" for x in unknown)


def _table_mismatches(node: OnnxNode) -> list[str]:
    """Unsupported attributes of a node with lookup tables, which are built to check them."""
    schema = schema_of(node) if node.domain == ML else None
    if schema and (mismatches := attribute_mismatches(node, schema)):
        return mismatches
    with error_context(node):
        with_lookups(node)
    return []


def _control_mismatches(node: OnnxNode) -> list[str]:
    """Unsupported attributes of a node with subgraphs. Raises `ModelError` if it is malformed."""
    if (schema := schema_of(node)) is None:
        return [f"at opset {node.opset}"]
    if mismatches := attribute_mismatches(node, schema):
        return mismatches
    if len(node.subgraphs) != (2 if node.op_type == "If" else 1):
        raise ModelError(f"the branches or the body of {node} must be graphs")
    if is_control(node) and not all(_arity_matches(node, graph) for graph in node.subgraphs):
        raise ModelError(
            f"the inputs and outputs of {node} and its subgraph do not agree in number"
        )
    as_loops(node)  # which makes the same check for the other types
    return []


def _arity_matches(node: OnnxNode, graph: OnnxGraph) -> bool:
    inputs, outputs = len(graph.inputs), len(graph.outputs)
    if node.op_type == "If":
        return len(node.inputs) == 1 and inputs == 0 and outputs >= len(node.outputs)
    states = len(node.inputs[2:])
    return inputs == 2 + states and outputs > max(states, len(node.outputs))
