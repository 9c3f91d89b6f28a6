"""The VJP of a `Loop`: a second loop that runs the iterations in reverse.

The forward loop stacks its carried state. Each backward iteration rematerializes the body from that
state, and then differentiates it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from jitnet.compiler.autodiff.transpose import transpose_load
from jitnet.compiler.autodiff.types import Cotangents, Differentiate
from jitnet.compiler.ir.dtypes import BOOL, arithmetic_type, is_float
from jitnet.compiler.ir.expr import Expr, Load, variables
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    GetResult,
    Loop,
    LoopCarried,
    Node,
    ScanOutput,
    Scope,
    SumLoop,
    ancestors,
    clone_node,
    source_of,
)
from jitnet.compiler.normalize.builder import GraphBuilder, read
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.errors import GradientError

_DYNAMIC_EXIT = (
    "a loop with a data-dependent trip count has a gradient only outside other loops, and only "
    "if what needs the gradient is an operand or was read before the loop"
)


class _State(NamedTuple):
    """A carried state of the backward loop. Its final value is a partial cotangent of `source`."""

    source: Node
    state: Node
    initial: Node
    yields: Node


def loop_vjp(
    loop: Loop,
    cotangents: Cotangents,
    active: Collection[Node],
    outer: GraphBuilder,
    differentiate: Differentiate,
) -> Iterator[tuple[Node, Node]]:
    """Yield (source, partial cotangent) for each active node that `loop` reads."""
    if not isinstance(loop.count, Expr) or loop.condition is not None:
        raise GradientError(_DYNAMIC_EXIT)
    floats = [n for n, state in enumerate(loop.carried) if is_float(state.dtype)]
    stacks = {y: dy for y, dy in cotangents.items() if isinstance(y, ScanOutput)}
    final = {y.position: dy for y, dy in cotangents.items() if isinstance(y, GetResult)}
    roots = [*(loop.yields[n] for n in floats), *(stack.element for stack in stacks)]
    remat = _Remat(loop.body, roots, active, outer, reversing=loop)

    primals = [loop.carried[n] for n in floats]
    states: list[Node] = [LoopCarried(x.shape, x.dtype, scope=remat.scope) for x in primals]
    given = {remat.alias(loop.yields[n]): state for n, state in zip(floats, states, strict=True)}
    given |= {remat.alias(y.element): remat.row(dy, y.element) for y, dy in stacks.items()}
    before = [remat.nodes[x] for x in primals]
    found = differentiate(given, [*before, *remat.slices, *remat.outside], remat.graph)

    # Carry the cotangent of each state, and an accumulator for each outer node that is not sliced.
    carries = []
    for n, state, node in zip(floats, states, before, strict=True):
        start = final.get(n) or outer.zeros_like(state)
        update = found.get(node) or remat.graph.zeros_like(state)
        carries.append(_State(loop.initial[n], state, start, update))
    carries += [remat.accumulator(x, found[x], outer) for x in remat.outside if x in found]
    initial, yields = tuple(c.initial for c in carries), tuple(c.yields for c in carries)
    parts = remat.scope, loop.count, tuple(c.state for c in carries), initial, yields
    back = Loop((), BOOL, *parts, None, origin=outer.origin, scope=outer.scope)
    for position, (node, state, *_) in enumerate(carries):
        total = GetResult(node.shape, state.dtype, back, position, scope=outer.scope)
        is_wider = state.dtype != node.dtype
        yield node, outer.like(node, functools.partial(read, total)) if is_wider else total
    for piece in remat.slices:
        if piece in found:
            yield _slice_vjp(piece, found[piece], back, outer)


def sum_vjp(
    loop: SumLoop,
    cotangents: Mapping[int, Node],
    active: Collection[Node],
    outer: GraphBuilder,
    differentiate: Differentiate,
) -> Iterator[tuple[Node, Node]]:
    """The VJP of a sum of terms is the sum of their VJPs. No state is stacked."""
    terms = {loop.terms[n]: cotangent for n, cotangent in cotangents.items()}
    body, found = _body_vjp(loop.body, terms.items(), active, outer, differentiate)
    return zip(found, outer.sums(body, loop.count, [*found.values()]), strict=True)


def _body_vjp(
    body: Scope,
    cotangents: Collection[tuple[Node, Node]],
    active: Collection[Node],
    outer: GraphBuilder,
    differentiate: Differentiate,
) -> tuple[Scope, Cotangents]:
    """A clone of `body` that ends in the cotangents of the outer nodes that it reads."""
    remat = _Remat(body, [node for node, _ in cotangents], active, outer)
    given = {remat.alias(node): cotangent for node, cotangent in cotangents}
    return remat.scope, differentiate(given, remat.outside, remat.graph)


def cond_vjp(
    cond: Cond,
    cotangents: Mapping[int, Node],
    active: Collection[Node],
    outer: GraphBuilder,
    differentiate: Differentiate,
) -> Iterator[tuple[Node, Node]]:
    """The VJP of `cond`: a second `Cond`, which rematerializes and differentiates each branch."""
    branches, found = [], []
    for branch, results in zip(cond.branches, cond.yields, strict=True):
        given = [(results[n], cotangent) for n, cotangent in cotangents.items()]
        body, own = _body_vjp(branch, given, active, outer, differentiate)
        branches.append(body)
        found.append(own)
    sources = list({**found[0], **found[1]})
    yields = tuple(tuple(own.get(x) or outer.zeros_like(x) for x in sources) for own in found)
    back = Cond((), BOOL, cond.predicate, tuple(branches), yields, scope=outer.scope)
    for position, x in enumerate(sources):
        yield x, GetResult(x.shape, x.dtype, back, position, scope=outer.scope)


def _slice_vjp(piece: Compute, part: Node, back: Loop, outer: GraphBuilder) -> tuple[Node, Node]:
    """Stack `part`, each iteration's cotangent of `piece`, and transpose the slice just once."""
    assert isinstance(back.count, Expr)
    stack = ScanOutput((back.count, *piece.shape), piece.dtype, back, part, scope=outer.scope)
    domain = index.variable(back.count), *piece.axes
    [load] = substitute([piece.body], {back.body.counter: domain[0]})
    assert isinstance(load, Load)
    return source_of(load), transpose_load(load, domain, read(stack, domain), outer)


def _enclosing(scope: Scope | None) -> Iterator[Scope]:
    while scope is not None:
        yield scope
        scope = scope.parent


class _Remat:
    """A clone of the part of `body` that `roots` need.

    If it is `reversing` a loop, it takes the iterations backwards, and reads their stacked states.
    """

    def __init__(
        self,
        body: Scope,
        roots: list[Node],
        active: Collection[Node],
        outer: GraphBuilder,
        reversing: Loop | None = None,
    ) -> None:
        count = build.extent(body.counter)
        self.scope = Scope(index.variable(count), body.exact, outer.scope)
        self.graph = GraphBuilder(outer.origin, self.scope)
        self.nodes: dict[Node, Node] = {}
        """The clone of each node of the body."""
        self.slices: list[Compute] = []
        """The slices of outer nodes that the loop's counter selects."""
        self._body, self._active, self._scopes = body, active, {body: self.scope}
        self._iteration, self._is_reversed = self.scope.counter, reversing is not None
        if reversing:
            self._iteration = sub(count, add(self.scope.counter, 1))
            for state in reversing.carried:
                stacked = (count, *state.shape), state.dtype, reversing, state
                self.nodes[state] = self.row(ScanOutput(*stacked, scope=reversing.scope), state)
        self._counters = {body.counter: self._iteration}
        needed = ancestors(roots, self._is_inside)
        for node in needed:
            if self._is_inside(node) and node not in self.nodes:
                self.nodes[node] = self._copied(node)
        self.outside = [node for node in needed if node in active and not self._is_inside(node)]
        """The active nodes that the body reads from outside."""

    def row(self, stack: Node, like: Node) -> Node:
        """This iteration's slice of `stack`."""
        return self.graph.like(like, lambda i: build.load(stack, (self._iteration, *i)))

    def accumulator(self, source: Node, part: Node, outer: GraphBuilder) -> _State:
        """A state that sums `part`, the iterations' cotangents of `source`, in at least float32."""
        total = LoopCarried(source.shape, arithmetic_type(source.dtype), scope=self.scope)
        return _State(source, total, outer.zeros_like(total), self.graph.total([total, part]))

    def alias(self, node: Node) -> Node:
        """A new node with this iteration's value of `node`, to take a cotangent of its own."""
        return self.graph.like(node, lambda i: build.load(self._new(node), i))

    def _is_inside(self, node: Node) -> bool:
        return self._body in _enclosing(node.scope)

    def _new(self, node: Node) -> Node:
        return self.nodes.get(node, node)

    def _copied(self, node: Node) -> Node:
        assert node.scope is not None
        self._scope(node.scope)
        done = {counter: new for counter, new in self._counters.items() if counter.free}

        def change(old: Expr, args: list[Expr]) -> Expr:
            if not isinstance(old, Load):
                return rebuild(old, args)
            load = build.load(self._new(source_of(old)), tuple(args[:-1]), args[-1])
            is_slice = self._is_reversed and node.scope is self._body and self._is_slice(old)
            return self._sliced(load) if is_slice else load

        def copy(expr: Expr) -> Expr:
            return rewrite([expr], change, enter=lambda part: not part.is_size, done=done)[0]

        return clone_node(node, copy, self._new, self._scope)

    def _scope(self, old: Scope) -> Scope:
        """Clone an inner loop's scope. No two loops of a program may share a counter."""
        if old not in self._scopes:
            assert old.parent is not None
            parent = self._scope(old.parent)
            counter = self._counters[old.counter] = index.variable(build.extent(old.counter))
            self._scopes[old] = Scope(counter, old.exact, parent)
        return self._scopes[old]

    def _is_slice(self, load: Load) -> bool:
        """Whether `load` reads an active outer node at an index set by the counter, not by data."""
        source = source_of(load)
        moves = self._body.counter in load.free and not any(arg.reads for arg in load.args)
        return moves and source in self._active and source not in self.nodes

    def _sliced(self, load: Expr) -> Expr:
        counters = {scope.counter for scope in _enclosing(self.scope)}
        axes = tuple(var for var in variables(load) if var not in counters)
        if not isinstance(load, Load) or not all(axis.extent.is_size for axis in axes):
            return load
        self.slices.append(piece := self.graph.over(axes, load))
        return build.load(piece, axes)
