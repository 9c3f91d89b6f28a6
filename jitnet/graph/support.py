"""Checking at load that every node of a model can be run, and listing all that cannot."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx

from jitnet.compiler.dtypes import SHORT_NAMES
from jitnet.errors import UnsupportedError
from jitnet.graph.ops import registry
from jitnet.graph.ops.registry import Converter
from jitnet.graph.structure import Graph, Node

OLDEST_OPSET = 7
_CONTROL = {"If": {"then_branch", "else_branch"}, "Loop": {"body"}}


def is_control(node: Node) -> bool:
    """Whether the executor itself runs `node`."""
    return not node.domain and node.op_type in _CONTROL


class Converters:
    """The built-in converters, behind those that a user supplied."""

    def __init__(self, custom: Mapping[str, Callable[..., Any]]) -> None:
        self.custom = dict(custom)
        self._custom = {
            name.removeprefix("::"): Converter(op, lenient=True) for name, op in custom.items()
        }

    def find(self, node: Node) -> Converter | None:
        """How to trace `node`."""
        return self._custom.get(_kind(node)) or registry.find(node.domain, node.op_type, node.opset)

    def check(self, graph: Graph) -> None:
        """Raises one error that lists everything in `graph` that is not supported."""
        problems: defaultdict[str, list[str]] = defaultdict(list)
        for inner in graph.all_graphs():
            for node in inner.nodes:
                for problem in self._problems(node):
                    problems[problem].append(node.label)
            types = [(i.name, i.dtype) for i in (*inner.inputs, *inner.outputs) if i.dtype]
            for name, dtype in (*types, *((n, a.dtype) for n, a in inner.constants.items())):
                if dtype.name not in SHORT_NAMES:
                    problems[
                        f"the element type {'string' if dtype.kind in 'OU' else dtype}"
                    ].append(name)
        if problems:
            lines = (
                f"\n  {problem} (at {places[0]!r}{f' and {len(places) - 1} more' * (len(places) > 1)})"
                for problem, places in problems.items()
            )
            raise UnsupportedError(
                "jitnet does not support all that this model uses:" + "".join(lines)
            )

    def _problems(self, node: Node) -> Iterator[str]:
        kind, newest = _kind(node), onnx.defs.onnx_opset_version()
        if not node.domain and not OLDEST_OPSET <= node.opset <= newest:
            yield f"opset {node.opset}, outside {OLDEST_OPSET} to {newest}"
        elif is_control(node):
            wrong = _CONTROL[node.op_type].symmetric_difference(node.attributes)
            yield from (f"{kind} with the attribute {name!r} extra or missing" for name in wrong)
        elif converter := self.find(node):
            yield from (f"{kind} {mismatch}" for mismatch in _mismatches(node, converter))
        else:
            yield f"the operator {kind} at opset {node.opset}"


def _kind(node: Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def _mismatches(node: Node, converter: Converter) -> Iterator[str]:
    parameters = converter.parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    positional = [p for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    given = len(given_inputs(node))
    if given > len(positional) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        yield f"with {given} inputs"
    keywords = [p for p in parameters if p.kind == p.KEYWORD_ONLY] + positional[
        given:
    ] * converter.lenient
    for name, value in node.attributes.items():
        if all(name != p.name for p in keywords) and inspect.Parameter.VAR_KEYWORD not in kinds:
            yield f"with the attribute {name!r}"
        elif name in converter.choices:
            items = value if isinstance(value, list) else [value]
            yield from (f"with {name}={v!r}" for v in items if v not in converter.choices[name])
    for p in {p.name: p for p in (*positional[given:], *keywords)}.values():
        if p.default is p.empty and p.name not in node.attributes and p.name != "outputs":
            yield f"without its {'attribute' if p.kind == p.KEYWORD_ONLY else 'input'} {p.name!r}"


def given_inputs(node: Node) -> tuple[str, ...]:
    """The node's inputs, without those that are left out at the end."""
    count = max((n for n, name in enumerate(node.inputs, 1) if name), default=0)
    return node.inputs[:count]
