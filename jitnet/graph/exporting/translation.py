"""Translating a trace to ONNX nodes.

A call of a library op becomes the standard node that its rule in `RULES` gives. If there is no
rule, or the rule declines, the op's IR is translated instead, one scalar primitive at a time.
"""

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
from jitnet.graph.exporting import control, expressions, layers, recurrent, tensors
from jitnet.graph.exporting.builder import ExportBuilder, Inexpressible, OnnxValue, declared
from jitnet.graph.exporting.context import Broadcast, Context, node_of
from jitnet.lang.tracing import OpCall
from jitnet.lang.values import Value
from jitnet.utils import pytree

RULES = {**layers.RULES, **tensors.RULES, **recurrent.RULES}


class Translator(Context):
    """Emits the nodes that `outputs` need, each on first use."""

    def __init__(self, graph: ExportBuilder, outputs: list[Node], calls: Iterable[OpCall]) -> None:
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

    def evaluate(self, expr: Expr) -> Broadcast:
        return expressions.evaluate(self, expr)

    def value(self, node: Node) -> OnnxValue:
        for earlier in self._pending(node):
            if earlier not in self.values:
                self._emit(earlier)
        return self.values[node]

    def _pending(self, root: Node) -> list[Node]:
        """The dependencies of `root` in topological order, so that a deep net does not recurse."""
        needed, pending = set(), [root]
        while pending:
            node = pending.pop()
            if node not in needed and node not in self.values:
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

    def _emit(self, node: Node) -> None:
        try:
            if node in self._calls:
                self._apply_rule(self._calls[node])
            if node not in self.values:
                self.values[node] = self._translate(node)
        except Inexpressible as error:
            raise UnsupportedError(f"cannot export {node.origin or 'a formula'}: {error}") from None

    def _apply_rule(self, call: OpCall) -> None:
        arguments = inspect.signature(call.function).bind(*call.args, **call.keywords)
        arguments.apply_defaults()
        results = _nodes(call.result)
        if any(ZERO in node.shape for node in (*_operands(call), *results)):
            return
        values = RULES[call.function](self, **arguments.arguments)
        if values is not None:
            for node, value in zip(results, pytree.flatten(values)[0], strict=True):
                self.values.setdefault(node, value.cast(node.dtype))

    def _translate(self, node: Node) -> OnnxValue:
        match node:
            case Constant(array=array):
                return self.graph.constant(array)
            case _ if ZERO in node.shape:
                return self.reshape(self.graph.constant([], node.dtype), node.shape)
            case Compute(axes=axes, body=body):
                return self.expand(self.evaluate(body), axes)
            case Scatter():
                return control.scatter(self, node)
            case Sort():
                return control.sort(self, node)
            case GetResult(producer=CustomVJP(outputs=outputs), position=position):
                return self.value(outputs[position])
            case GetResult(producer=Scan() | Loop() as op, position=position):
                return self._results(op)[position]
            case GetResult(producer=Cond() as cond, position=position):
                return self.once(cond, lambda: self._if(cond))[position]
            case ScanOutput(producer=op):
                return self._results(op)[len(op.carried) + self._stacks[op].index(node)]
        raise Inexpressible(f"ONNX has nothing like {node}")

    def _results(self, op: Loop | Scan) -> list[OnnxValue]:
        if isinstance(op, Scan):
            return self.once(op, lambda: control.scan(self, op))
        stacked = [stack.element for stack in self._stacks.get(op, ())]
        self._open.append(op.body)
        results = self.once(op, lambda: control.loop(self, op, stacked))
        self._open.pop()
        return results

    def _if(self, cond: Cond) -> list[OnnxValue]:
        graph, branches = self.graph, dict[str, Any]()
        for name, scope, results in zip(("then", "else"), cond.branches, cond.yields, strict=True):
            self._open.append(scope)
            with self.nested():
                outputs = [declared(graph.fresh(name, result.dtype)) for result in results]
                branches[f"{name}_branch"] = graph.finish([], outputs, [*map(self.value, results)])
            self._open.pop()
        dtypes = [result.dtype for result in cond.yields[0]]
        return graph.results("If", [self.value(cond.predicate)], dtypes, **branches)


def _nodes(tree: object) -> list[Node]:
    return [node_of(leaf) for leaf in pytree.flatten(tree)[0] if isinstance(leaf, Value)]


def _operands(call: OpCall) -> list[Node]:
    return _nodes((call.args, call.keywords))
