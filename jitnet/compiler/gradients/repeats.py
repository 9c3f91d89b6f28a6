"""The gradient of a loop: a second loop, which redoes each round from its stacked state."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from jitnet.compiler import build, index
from jitnet.compiler.dtypes import BOOL, is_float
from jitnet.compiler.gradients.inversion import transposed
from jitnet.compiler.gradients.making import Maker, read
from jitnet.compiler.gradients.ordered import Differentiate
from jitnet.compiler.ir import Expr, Load, variables
from jitnet.compiler.nodes import (
    Carried,
    Compute,
    Loop,
    Node,
    Part,
    Scope,
    Stack,
    ancestors,
    source_of,
)
from jitnet.compiler.polynomials import add, sub
from jitnet.compiler.remapping import remapped
from jitnet.compiler.rewriting import rebuild, rewrite, substitute
from jitnet.errors import GradientError


def loop_gradients(
    loop: Loop,
    gradients: Mapping[Node, Node],
    active: Collection[Node],
    outer: Maker,
    differentiate: Differentiate,
) -> Iterator[tuple[Node, Node]]:
    """Each active node that `loop` reads, with a share of its gradient."""
    if not isinstance(loop.count, Expr) or loop.proceed is not None:
        raise GradientError("inside another loop, a loop that data ends has no gradient")
    redo = _Redo(loop, loop.count, active, outer)
    make, floats = redo.make, [n for n, state in enumerate(loop.carried) if is_float(state.dtype)]
    stacks = {result: g for result, g in gradients.items() if isinstance(result, Stack)}
    roots = [*(loop.following[n] for n in floats), *(stack.of for stack in stacks)]
    redo.copy(roots)

    states = [redo.carried(loop.carried[n]) for n in floats]
    seeds = {redo.twin(loop.following[n]): state for n, state in zip(floats, states, strict=True)}
    seeds |= {redo.twin(stack.of): redo.row(g, stack.of) for stack, g in stacks.items()}
    before = [redo.nodes[loop.carried[n]] for n in floats]
    read_by_body = {source for node in redo.nodes for source in node.sources} | {*roots}
    outside = [n for n in active if n in read_by_body and not _lies_in(n.scope, loop.body)]
    found = differentiate(seeds, [*before, *redo.slices, *outside], make)

    shared = [node for node in outside if node in found]
    sums = [redo.carried(node) for node in shared]
    final = {result.position: g for result, g in gradients.items() if isinstance(result, Part)}
    initial = [final.get(n) or _zeros(loop.carried[n], outer) for n in floats]
    initial += [_zeros(node, outer) for node in shared]
    following = [found.get(node) or _zeros(node, make) for node in before]
    following += [
        make.total([total, found[node]]) for total, node in zip(sums, shared, strict=True)
    ]
    parts = (*states, *sums), tuple(initial), tuple(following), None
    back = Loop((), BOOL, redo.scope, loop.count, *parts, origin=outer.origin, scope=outer.scope)
    for position, node in enumerate([*(loop.initial[n] for n in floats), *shared]):
        yield node, Part(node.shape, node.dtype, back, position, scope=outer.scope)
    for piece in (piece for piece in redo.slices if piece in found):
        # What each round reads of an outer node is stacked, and sent back to it all at once.
        stack = Stack(
            (loop.count, *piece.shape), piece.dtype, back, found[piece], scope=outer.scope
        )
        domain = index.variable(loop.count), *piece.axes
        [load] = substitute([piece.body], {redo.scope.counter: domain[0]})
        assert isinstance(load, Load)
        yield source_of(load), transposed(load, domain, read(stack, domain), outer)


def _zeros(like: Node, make: Maker) -> Node:
    return make.full(like.shape, 0, like.dtype)


def _lies_in(scope: Scope | None, body: Scope) -> bool:
    while scope is not None and scope is not body:
        scope = scope.parent
    return scope is body


class _Redo:
    """A copy of a loop's body that goes through the rounds from last to first."""

    def __init__(self, loop: Loop, count: Expr, active: Collection[Node], outer: Maker) -> None:
        self.scope = Scope(index.variable(count), loop.body.exact, outer.scope)
        self.make = Maker(outer.origin, self.scope)
        self.slices: list[Compute] = []
        self._loop, self._active, self._scopes = loop, active, {loop.body: self.scope}
        self._round = sub(count, add(self.scope.counter, 1))
        self.nodes: dict[Node, Node] = {}
        for state in loop.carried:
            history = Stack((count, *state.shape), state.dtype, loop, state, scope=loop.scope)
            self.nodes[state] = self.row(history, state)

    def row(self, stack: Node, like: Node) -> Node:
        """This round's part of `stack`."""
        return self.make.like(like, lambda i: build.load(stack, (self._round, *i)))

    def carried(self, like: Node) -> Node:
        """A new state of the backward loop."""
        return Carried(like.shape, like.dtype, scope=self.scope)

    def twin(self, node: Node) -> Node:
        """A new node with this round's value of `node`, to take a seed of its own."""
        return self.make.like(node, lambda i: build.load(self.nodes.get(node, node), i))

    def copy(self, roots: list[Node]) -> None:
        """Copies what `roots` need of the body."""
        for node in ancestors(roots, lambda node: _lies_in(node.scope, self._loop.body)):
            if _lies_in(node.scope, self._loop.body) and node not in self.nodes:
                self.nodes[node] = self._copied(node)

    def _copied(self, node: Node) -> Node:
        counter = self._loop.body.counter
        done: dict[Expr, Expr] = {counter: self._round} if counter.free else {}

        def change(old: Expr, args: list[Expr]) -> Expr:
            if not isinstance(old, Load):
                return rebuild(old, args)
            source = source_of(old)
            load = build.load(self.nodes.get(source, source), tuple(args[:-1]), args[-1])
            moves = counter in old.free and not any(arg.reads for arg in args)
            outside = source in self._active and source not in self.nodes
            return (
                self._sliced(load) if moves and outside and node.scope is self._loop.body else load
            )

        return remapped(
            node,
            lambda expr: rewrite([expr], change, enter=lambda e: not e.is_size, done=done)[0],
            lambda source: self.nodes.get(source, source),
            self._scope,
        )

    def _scope(self, old: Scope) -> Scope:
        if old not in self._scopes:
            assert old.parent is not None
            self._scopes[old] = Scope(old.counter, old.exact, self._scope(old.parent))
        return self._scopes[old]

    def _sliced(self, load: Expr) -> Expr:
        counters, scope = set(), self.make.scope
        while scope is not None:
            counters.add(scope.counter)
            scope = scope.parent
        axes = tuple(var for var in variables(load) if var not in counters)
        if not isinstance(load, Load) or not all(axis.extent.is_size for axis in axes):
            return load
        self.slices.append(piece := self.make.over(axes, load))
        return build.load(piece, axes)
