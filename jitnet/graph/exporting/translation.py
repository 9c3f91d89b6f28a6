"""Translating a traced program: a library call by its rule, and any other node by its formula."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from jitnet.compiler.ir.expr import ZERO, Expr, Load, walk
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    Constant,
    CustomVJP,
    GetResult,
    Loop,
    Node,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
    Sort,
    ancestors,
    source_of,
)
from jitnet.errors import UnsupportedError
from jitnet.graph.exporting import expressions, layers, ordered, recurrent, tensors
from jitnet.graph.exporting.builder import Builder, Inexpressible, Wire, declared
from jitnet.graph.exporting.fields import Field, Writer, node_of
from jitnet.lang.tracing import OpCall
from jitnet.lang.values import Value
from jitnet.utils import pytree

RULES = {**layers.RULES, **tensors.RULES, **recurrent.RULES}


class Translator(Writer):
    """Writes the nodes that `outputs` need, each when it is first asked for."""

    def __init__(self, graph: Builder, outputs: Sequence[Node], calls: Iterable[OpCall]) -> None:
        super().__init__(graph)
        self._calls = {
            result: call
            for call in calls
            if call.function in RULES
            for result in _nodes(call.result)
            if result not in _operands(call)
        }
        self._stacks: dict[Loop, list[ScanOutput]] = {}
        for node in ancestors(outputs):
            if isinstance(node, ScanOutput):
                self._stacks.setdefault(node.producer, []).append(node)
        self._open: list[Scope | None] = [None]

    def field(self, expr: Expr) -> Field:
        return expressions.evaluate(self, expr)

    def wire(self, node: Node) -> Wire:
        for earlier in self._unwritten(node):
            if earlier not in self.wires:
                self._write(earlier)
        return self.wires[node]

    def _unwritten(self, root: Node) -> list[Node]:
        """What `root` needs, in order, so that no depth of network makes for deep recursion."""
        needed, pending = set(), [root]
        while pending:
            node = pending.pop()
            if node not in needed and node not in self.wires:
                needed.add(node)
                pending += self._needs(node)
        regions = Loop | Cond | Scan | CustomVJP
        here = (n for n in needed if n.scope in self._open and not isinstance(n, regions))
        return sorted(here, key=lambda node: node.serial)

    def _needs(self, node: Node) -> Sequence[Node]:
        if node in self._calls:
            return _operands(self._calls[node])
        if isinstance(node, Compute):
            parts = walk([node.body], expressions.forward_arguments)
            return [source_of(part) for part in parts if isinstance(part, Load)]
        return node.keys.sources if isinstance(node, Sort) else node.sources

    def _write(self, node: Node) -> None:
        try:
            if node in self._calls:
                self._follow_rule(self._calls[node])
            if node not in self.wires:
                self.wires[node] = self._translate(node)
        except Inexpressible as reason:
            raise UnsupportedError(
                f"cannot export {node.origin or 'a formula'}: {reason}"
            ) from None

    def _follow_rule(self, call: OpCall) -> None:
        arguments = inspect.signature(call.function).bind(*call.args, **call.keywords)
        arguments.apply_defaults()
        results = _nodes(call.result)
        if any(ZERO in node.shape for node in (*_operands(call), *results)):
            return
        wires = RULES[call.function](self, **arguments.arguments)
        if wires is not None:
            for node, wire in zip(results, pytree.flatten(wires)[0], strict=True):
                self.wires.setdefault(node, wire.cast(node.dtype))

    def _translate(self, node: Node) -> Wire:
        match node:
            case Constant(array=array):
                return self.graph.constant(array)
            case _ if ZERO in node.shape:
                return self.reshape(self.graph.constant([], node.dtype), node.shape)
            case Compute(axes=axes, body=body):
                return self.spread(self.field(body), axes)
            case Scatter():
                return ordered.scatter(self, node)
            case Sort():
                return ordered.sort(self, node)
            case GetResult(producer=CustomVJP(outputs=outputs), position=position):
                return self.wire(outputs[position])
            case GetResult(producer=Scan() | Loop() as whole, position=position):
                return self._results(whole)[position]
            case GetResult(producer=Cond() as cond, position=position):
                return self.once(cond, lambda: self._if(cond))[position]
            case ScanOutput(producer=whole):
                return self._results(whole)[len(whole.carried) + self._stacks[whole].index(node)]
        raise Inexpressible(f"ONNX has nothing like {node}")

    def _results(self, whole: Loop | Scan) -> list[Wire]:
        if isinstance(whole, Scan):
            return self.once(whole, lambda: ordered.scan(self, whole))
        stacked = [stack.element for stack in self._stacks.get(whole, ())]
        self._open.append(whole.body)
        results = self.once(whole, lambda: ordered.loop(self, whole, stacked))
        self._open.pop()
        return results

    def _if(self, cond: Cond) -> list[Wire]:
        graph, branches = self.graph, dict[str, Any]()
        for name, scope, results in zip(("then", "else"), cond.branches, cond.yields, strict=True):
            self._open.append(scope)
            with self.nested():
                outputs = [declared(graph.fresh(name, result.dtype)) for result in results]
                branches[f"{name}_branch"] = graph.finish([], outputs, [*map(self.wire, results)])
            self._open.pop()
        dtypes = [result.dtype for result in cond.yields[0]]
        return graph.results("If", [self.wire(cond.predicate)], dtypes, **branches)


def _nodes(tree: object) -> list[Node]:
    return [node_of(leaf) for leaf in pytree.flatten(tree)[0] if isinstance(leaf, Value)]


def _operands(call: OpCall) -> list[Node]:
    return _nodes((call.args, call.keywords))
