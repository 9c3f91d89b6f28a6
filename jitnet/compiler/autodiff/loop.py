"""The gradient of a loop: a second loop, which redoes each round from its stacked state."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitnet.compiler.autodiff.builder import GraphBuilder, read
from jitnet.compiler.autodiff.scatter_scan import Differentiate
from jitnet.compiler.autodiff.transpose import transposed
from jitnet.compiler.ir.clone import clone_node
from jitnet.compiler.ir.dtypes import BOOL, arithmetic_type, is_float
from jitnet.compiler.ir.expr import ONE, Expr, Load, variables
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    GetResult,
    Loop,
    LoopCarried,
    Node,
    ScanOutput,
    Scope,
    ancestors,
    source_of,
)
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.errors import GradientError

_ENDED_BY_DATA = (
    "a loop that data ends has a gradient only outside other loops, and only if what "
    "needs the gradient is an operand or was read before the loop"
)


class _Carry(NamedTuple):
    """A state of the backward loop, which ends as a share of the gradient of `source`."""

    source: Node
    state: Node
    initial: Node
    yields: Node


def loop_gradients(
    loop: Loop,
    gradients: Mapping[Node, Node],
    active: Collection[Node],
    outer: GraphBuilder,
    differentiate: Differentiate,
) -> Iterator[tuple[Node, Node]]:
    """Each active node that `loop` reads, with a share of its gradient."""
    if not isinstance(loop.count, Expr) or loop.condition is not None:
        raise GradientError(_ENDED_BY_DATA)
    floats = [n for n, state in enumerate(loop.carried) if is_float(state.dtype)]
    stacks = {result: g for result, g in gradients.items() if isinstance(result, ScanOutput)}
    final = {result.position: g for result, g in gradients.items() if isinstance(result, GetResult)}
    roots = [*(loop.yields[n] for n in floats), *(stack.element for stack in stacks)]
    redo = _Redo(loop, loop.count, roots, active, outer)

    states = [redo.carried(loop.carried[n]) for n in floats]
    seeds = {redo.twin(loop.yields[n]): state for n, state in zip(floats, states, strict=True)}
    seeds |= {redo.twin(stack.element): redo.row(g, stack.element) for stack, g in stacks.items()}
    before = [redo.nodes[loop.carried[n]] for n in floats]
    found = differentiate(seeds, [*before, *redo.slices, *redo.outside], redo.make)

    # The backward loop carries the gradient of each state, and a sum for each node read whole.
    carries = [
        _Carry(
            source=loop.initial[n],
            state=state,
            initial=final.get(n) or outer.zeros_like(state),
            yields=found.get(node) or redo.make.zeros_like(state),
        )
        for n, state, node in zip(floats, states, before, strict=True)
    ]
    carries += [redo.summing(node, found[node], outer) for node in redo.outside if node in found]
    back = _backward_loop(redo.scope, loop.count, carries, outer)
    for position, (node, state, *_) in enumerate(carries):
        total = GetResult(node.shape, state.dtype, back, position, scope=outer.scope)
        is_wider = state.dtype != node.dtype
        yield node, outer.like(node, functools.partial(read, total)) if is_wider else total
    for piece in redo.slices:
        if piece in found:
            yield _sent_back(piece, found[piece], back, outer)


def cond_gradients(
    cond: Cond,
    cotangents: Mapping[int, Node],
    active: Collection[Node],
    outer: GraphBuilder,
    differentiate: Differentiate,
) -> Iterator[tuple[Node, Node]]:
    """The VJP of `cond`: a second `Cond`, which rematerializes and differentiates each branch."""
    branches, found = [], []
    for branch, results in zip(cond.branches, cond.yields, strict=True):
        once = Loop((), BOOL, branch, ONE, (), (), (), None)
        body = _Redo(once, ONE, [results[n] for n in cotangents], active, outer)
        seeds = {body.twin(results[n]): cotangent for n, cotangent in cotangents.items()}
        branches.append(body.scope)
        found.append(differentiate(seeds, body.outside, body.make))
    sources = list(found[0] | found[1])
    yields = tuple(tuple(own.get(x) or outer.zeros_like(x) for x in sources) for own in found)
    back = Cond((), BOOL, cond.predicate, tuple(branches), yields, scope=outer.scope)
    for position, x in enumerate(sources):
        yield x, GetResult(x.shape, x.dtype, back, position, scope=outer.scope)


def _backward_loop(
    body: Scope, count: Expr, carries: Sequence[_Carry], outer: GraphBuilder
) -> Loop:
    states = tuple(carry.state for carry in carries)
    initial = tuple(carry.initial for carry in carries)
    following = tuple(carry.yields for carry in carries)
    parts = body, count, states, initial, following
    return Loop((), BOOL, *parts, None, origin=outer.origin, scope=outer.scope)


def _sent_back(
    piece: Compute, gradient: Node, back: Loop, outer: GraphBuilder
) -> tuple[Node, Node]:
    """The gradient of an outer node, all at once, from that of each round's `piece`."""
    assert isinstance(back.count, Expr)
    stack = ScanOutput((back.count, *piece.shape), piece.dtype, back, gradient, scope=outer.scope)
    domain = index.variable(back.count), *piece.axes
    [load] = substitute([piece.body], {back.body.counter: domain[0]})
    assert isinstance(load, Load)
    return source_of(load), transposed(load, domain, read(stack, domain), outer)


def _around(scope: Scope | None) -> Iterator[Scope]:
    """`scope` and those that it lies in."""
    while scope is not None:
        yield scope
        scope = scope.parent


class _Redo:
    """A copy of what `roots` need of a loop's body, which goes from the last round to the first."""

    def __init__(
        self,
        loop: Loop,
        count: Expr,
        roots: list[Node],
        active: Collection[Node],
        outer: GraphBuilder,
    ) -> None:
        self.scope = Scope(index.variable(count), loop.body.exact, outer.scope)
        self.make = GraphBuilder(outer.origin, self.scope)
        self.nodes: dict[Node, Node] = {}
        """The copy of each node of the body."""
        self.slices: list[Compute] = []
        """The pieces of outer nodes that change with the round."""
        self._loop, self._active, self._scopes = loop, active, {loop.body: self.scope}
        self._round = sub(count, add(self.scope.counter, 1))
        self._counters = {loop.body.counter: self._round}
        for state in loop.carried:
            history = ScanOutput((count, *state.shape), state.dtype, loop, state, scope=loop.scope)
            self.nodes[state] = self.row(history, state)
        needed = ancestors(roots, self._is_inside)
        for node in needed:
            if self._is_inside(node) and node not in self.nodes:
                self.nodes[node] = self._copied(node)
        self.outside = [node for node in needed if node in active and not self._is_inside(node)]
        """The active nodes that the body reads from outside."""

    def row(self, stack: Node, like: Node) -> Node:
        """This round's part of `stack`."""
        return self.make.like(like, lambda i: build.load(stack, (self._round, *i)))

    def carried(self, like: Node) -> Node:
        """A new state of the backward loop."""
        return LoopCarried(like.shape, like.dtype, scope=self.scope)

    def summing(self, source: Node, share: Node, outer: GraphBuilder) -> _Carry:
        """A state that adds up each round's `share` of the gradient of an outer node.

        It accumulates float16 and bfloat16 in float32.
        """
        total = LoopCarried(source.shape, arithmetic_type(source.dtype), scope=self.scope)
        return _Carry(source, total, outer.zeros_like(total), self.make.total([total, share]))

    def twin(self, node: Node) -> Node:
        """A new node with this round's value of `node`, to take a seed of its own."""
        return self.make.like(node, lambda i: build.load(self._new(node), i))

    def _is_inside(self, node: Node) -> bool:
        return self._loop.body in _around(node.scope)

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
            is_piece = node.scope is self._loop.body and self._is_piece(old)
            return self._sliced(load) if is_piece else load

        def copy(expr: Expr) -> Expr:
            return rewrite([expr], change, enter=lambda part: not part.is_size, done=done)[0]

        return clone_node(node, copy, self._new, self._scope)

    def _scope(self, old: Scope) -> Scope:
        """The copy of an inner loop's scope. No two loops of a program may share a counter."""
        if old not in self._scopes:
            assert old.parent is not None
            parent = self._scope(old.parent)
            counter = self._counters[old.counter] = index.variable(build.extent(old.counter))
            self._scopes[old] = Scope(counter, old.exact, parent)
        return self._scopes[old]

    def _is_piece(self, load: Load) -> bool:
        """Whether `load` reads an active outer node at a place that the round alone moves."""
        source = source_of(load)
        moves = self._loop.body.counter in load.free and not any(arg.reads for arg in load.args)
        return moves and source in self._active and source not in self.nodes

    def _sliced(self, load: Expr) -> Expr:
        counters = {scope.counter for scope in _around(self.scope)}
        axes = tuple(var for var in variables(load) if var not in counters)
        if not isinstance(load, Load) or not all(axis.extent.is_size for axis in axes):
            return load
        self.slices.append(piece := self.make.over(axes, load))
        return build.load(piece, axes)
