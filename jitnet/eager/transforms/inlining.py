"""Inlines the graph of an earlier trace, whose symbols are its own, into the trace in progress."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from jitnet.compiler.cloning import Cloner
from jitnet.compiler.ir.expr import ZERO, Expr, Symbol
from jitnet.compiler.ir.graph import CustomVJP, Input, Node, Scope
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.symbolic.shape_env import ShapeGuards
from jitnet.lang.tracing import current

_Sizes = Mapping[Expr, Expr]


def inlined(
    roots: Sequence[Node], inputs: Mapping[Node, Node], sizes: _Sizes, scope: Scope | None
) -> list[Node]:
    """`roots`, reading the nodes `inputs` and with the expressions `sizes` for their symbols."""
    inliner = _Inliner(roots, inputs, scope, sizes)
    inliner.run()
    return list(map(inliner.new, roots))


def assume_zero(equalities: Iterable[Expr], sizes: _Sizes) -> None:
    """Tells this trace the `equalities` of the earlier one."""
    for zero in rewrite(equalities, done=dict(sizes)):
        current().guards.equal(zero, ZERO)


class _Inliner(Cloner):
    def visit(self, node: Node) -> Node:
        new = super().visit(node)
        if type(node) is CustomVJP and isinstance(new, CustomVJP) and self.sizes:
            return replace(new, rule=functools.partial(_inlined_rule, node, self.sizes))
        return new


def _inlined_rule(
    node: CustomVJP,
    sizes: _Sizes,
    cotangents: Sequence[Node],
    outputs: Sequence[Node],
    inputs: Sequence[Node],
    scope: Scope | None,
) -> list[Node | None]:
    """Traces a custom VJP in the earlier trace's symbols, since its statics may be sizes."""
    trace, likes = current(), (node.outputs, node.outputs, node.inputs)
    given = [[Input(x.shape, x.dtype) for x in nodes] for nodes in likes]
    values = {x.number: trace.guards.present[sizes[x]] for x in sizes if isinstance(x, Symbol)}
    guards = ShapeGuards([values.get(n, 0) for n in range(max(values) + 1)])
    outer = trace.guards, trace.is_backward
    trace.guards, trace.is_backward = guards, True
    try:
        parts = node.rule(*given, None)
    finally:
        trace.guards, trace.is_backward = outer
    for condition in rewrite(guards.conditions, done=dict(sizes)):
        trace.guards.decide(condition)
    pairs = zip((x for own in given for x in own), (*cotangents, *outputs, *inputs), strict=True)
    found = iter(inlined([x for x in parts if x], dict(pairs), sizes, scope))
    return [x and next(found) for x in parts]
