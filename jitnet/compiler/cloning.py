"""Clones the part of a graph that depends on some of its nodes. Each transform extends this.

A loop or a `Cond` is cloned whole if any node of its bodies is. Each clone gets new variables, in
the order of the old ones, so that it matches the same patterns and may be fused with its original.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from jitnet.compiler.ir.expr import Expr, Load, Var, serials, walk
from jitnet.compiler.ir.graph import (
    Cond,
    Constant,
    CustomVJP,
    GetResult,
    Input,
    Loop,
    Node,
    ScanOutput,
    Scope,
    ancestors,
    clone_node,
    source_of,
)
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

N = TypeVar("N", bound=Node)
Change = Callable[[Expr, list[Expr]], Expr]


class Checkpoint(CustomVJP):
    """The identity on `outputs`. Its VJP computes them again from `inputs`, and uses no rule."""


def bodies(node: Node) -> tuple[Scope, ...]:
    """The regions that `node` runs."""
    return (node.body,) if isinstance(node, Loop) else getattr(node, "branches", ())


def enclosing(scope: Scope | None) -> Iterator[Scope]:
    """`scope` and the regions around it, innermost first."""
    while scope is not None:
        yield scope
        scope = scope.parent


class Cloner:
    """Clones what `roots` need and depends on the keys of `replaced`, with its values in place.

    The clones go into `scope`. With `sizes`, which replaces symbols, all but the leaves are cloned.
    """

    def __init__(
        self,
        roots: Iterable[Node],
        replaced: Mapping[Node, Node],
        scope: Scope | None,
        sizes: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._new, self._top, self.sizes = dict(replaced), scope, sizes or {}
        oldest = 0 if sizes is not None else min((x.serial for x in replaced), default=0)
        self.nodes = ancestors(roots, lambda x: x not in replaced and x.serial > oldest)
        self._owners = {body: node for node in self.nodes for body in bodies(node)}
        self._scopes: dict[Scope, Scope] = {}
        self._members: defaultdict[Scope | None, list[Node]] = defaultdict(list)
        varying = (x for x in self.nodes if not isinstance(x, Constant | Input))
        changed = self._changed(replaced if sizes is None else varying)
        for node in self.nodes:
            if node in changed and node not in replaced:
                self._members[node.scope if node.scope in self._owners else None].append(node)

    def _changed(self, seeds: Iterable[Node]) -> set[Node]:
        edges = [(source, node) for node in self.nodes for source in node.sources]
        for node in self.nodes:
            if node.scope in self._owners:
                edges += [(node, self._owners[node.scope]), (self._owners[node.scope], node)]
        return _reached(seeds, edges)

    def varying(
        self, seeds: Iterable[Node], may_vary: Callable[[Node], bool] = lambda _: True
    ) -> set[Node]:
        """The nodes whose values depend on `seeds`. Each state of a loop counts by itself."""
        edges = [(source, node) for node in self.nodes for source in _operands(node)]
        for loop in (node for node in self.nodes if isinstance(node, Loop)):
            controls = [x for x in (loop.count, loop.condition) if isinstance(x, Node)]
            for state, *values in zip(loop.carried, loop.initial, loop.yields, strict=True):
                edges += [(source, state) for source in (*values, *controls)]
        return _reached(seeds, (edge for edge in edges if may_vary(edge[1])))

    def new(self, node: Node) -> Node:
        """What takes the place of `node`."""
        return self._new.get(node, node)

    def run(self, body: Scope | None = None) -> None:
        """Visits the nodes of `body`, or by default those outside all cloned regions."""
        for node in self._members[body]:
            self._new[node] = self.visit(node)

    def visit(self, node: Node) -> Node:
        """The rule for one node. This one only clones it."""
        for body in bodies(node):
            self.run(body)
        return self.clone(node)

    def scope(self, old: Scope | None) -> Scope | None:
        """The region for the clones of the nodes of `old`."""
        return self.body(old) if old in self._owners else self._top

    def body(self, old: Scope) -> Scope:
        """The clone of a region. No two loops of a program may share a counter."""
        if old not in self._scopes:
            [count] = rewrite([build.extent(old.counter)], done=dict(self.sizes))
            self._scopes[old] = Scope(index.variable(count), old.exact, self.scope(old.parent))
        return self._scopes[old]

    def graph(self, node: Node) -> GraphBuilder:
        """Builds nodes beside the clone of `node`."""
        return GraphBuilder(node.origin, self.scope(node.scope))

    def load(self, old: Expr, args: list[Expr]) -> Expr:
        """`old` with new arguments, reading the clone of its source if it is a load."""
        if isinstance(old, Load):
            return build.load(self.new(source_of(old)), tuple(args[:-1]), args[-1])
        return rebuild(old, args)

    def clone(self, node: N, change: Change | None = None) -> N:
        """A copy of `node` that reads the clones of its sources; `change` may replace `load`."""
        done = dict(self.sizes)
        for region in (x for x in enclosing(node.scope) if x.counter.free):
            done[region.counter] = (self.body(region) if region in self._owners else region).counter
        parts = walk(_expressions(node), lambda part: () if part.is_size else part.args)
        old = sorted({part.serial for part in parts if isinstance(part, Var)})
        numbers = {serial: next(serials) for serial in old}

        def renamed(part: Expr, args: list[Expr]) -> Expr:
            if isinstance(part, Var):
                return rebuild(Var(numbers[part.serial], part.extent), args)
            return (change or self.load)(part, args)

        def enter(part: Expr) -> bool:
            return not part.is_size or bool(self.sizes and part.args)

        def cloned(root: Expr) -> Expr:
            return rewrite([root], renamed, enter=enter, done=done)[0]

        def region_of(old: Scope) -> Scope:
            return self.body(old) if old in self._owners else old

        return replace(clone_node(node, cloned, self.new, region_of), scope=self.scope(node.scope))


def cloned(roots: Sequence[Node], replaced: Mapping[Node, Node], scope: Scope | None) -> list[Node]:
    """`roots`, as a plain `Cloner` with these arguments makes them."""
    cloner = Cloner(roots, replaced, scope)
    cloner.run()
    return list(map(cloner.new, roots))


def _reached(seeds: Iterable[Node], edges: Iterable[tuple[Node, Node]]) -> set[Node]:
    successors: defaultdict[Node, list[Node]] = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    found = set(seeds)
    pending = list(found)
    while pending:
        fresh = {node for node in successors[pending.pop()] if node not in found}
        found |= fresh
        pending += fresh
    return found


def _operands(node: Node) -> Sequence[Node]:
    """The nodes that the elements of `node` come from, looking through multi-result nodes."""
    match node:
        case GetResult(producer=Loop(carried=carried), position=n):
            return (carried[n],)
        case GetResult(producer=Cond(predicate=predicate, yields=(first, second)), position=n):
            return predicate, first[n], second[n]
        case GetResult(producer=Checkpoint(outputs=outputs), position=n):
            return (outputs[n],)
        case ScanOutput(element=element):
            return (element,)
    return node.sources


def _expressions(node: Node) -> list[Expr]:
    parts: list[Any] = [getattr(node, field.name) for field in fields(node)]
    items = (item for part in parts for item in (part if isinstance(part, tuple) else (part,)))
    return [item for item in items if isinstance(item, Expr)]
