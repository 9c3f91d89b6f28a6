"""Batching, the rewrite behind `vmap`: each node that varies with the example gains a first axis.

    y[i] = sum(w[i, k] * x[k] for k)    ->    y[b, i] = sum(w[i, k] * x[b, k] for k)

What does not vary is still computed once. A loop whose length varies runs until its last example
is done, and a `Cond` whose predicate varies runs each branch that some example takes. A mask then
says which examples count: the others keep their states, and fail no bounds check.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from jitnet.compiler.cloning import Checkpoint, Cloner, bodies, enclosing
from jitnet.compiler.ir.dtypes import BOOL, INT64, DType
from jitnet.compiler.ir.expr import TRUE, ZERO, Assert, Expr, Load, While
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    CustomVJP,
    GetResult,
    Loop,
    LoopCarried,
    Node,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
    Shape,
    SumLoop,
    ancestors,
    source_of,
)
from jitnet.compiler.normalize.builder import GraphBuilder, masked, read
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add

_Rule = Callable[..., Sequence[Node | None]]


class Example(Node):
    """A placeholder for one example's part of a mapped tensor. No plan may read one."""


def is_mapped(*nodes: Node) -> bool:
    """Whether one of `nodes` differs between the examples of some batch."""
    return any(isinstance(node, Example) for node in ancestors(nodes))


@dataclass(eq=False)
class Batch:
    """The examples of one `vmap`."""

    size: Expr
    stacks: dict[Node, Node] = field(default_factory=dict)
    """For each `Example`, the tensor that has all examples along its first axis."""

    def example_of(self, stack: Node) -> Node:
        """A new placeholder for a row of `stack`."""
        example = Example(stack.shape[1:], stack.dtype, scope=stack.scope)
        self.stacks[example] = stack
        return example

    def stacked(self, roots: Sequence[Node], graph: GraphBuilder) -> list[Node | None]:
        """Each of `roots` for all examples, or None if it is the same for all."""
        batcher = _Batcher(roots, self, graph.scope)
        batcher.run()
        return [batcher.new(root) if root in batcher.mapped else None for root in roots]

    def broadcast(self, node: Node, graph: GraphBuilder) -> Node:
        """`node`, repeated for each example."""
        return tabulated(graph, (self.size, *node.shape), lambda i: build.load(node, i[1:]))

    def greatest(self, node: Node) -> Node:
        """The maximum of `node` over the examples."""
        [stack] = self.stacked([node], graph := GraphBuilder(node.origin, node.scope))
        return node if stack is None else self.reduced("maximum", stack, graph)

    def reduced(self, op: str, stack: Node, graph: GraphBuilder) -> Node:
        """The reduction of `stack` over the examples."""

        def element(position: Shape) -> Expr:
            example = index.variable(self.size)
            return build.reduce(op, [example], read(stack, (example, *position)))

        return tabulated(graph, stack.shape[1:], element, stack.dtype)


def tabulated(
    graph: GraphBuilder, shape: Shape, element: Callable[[Shape], Expr], dtype: DType | None = None
) -> Node:
    """The node of `shape` whose elements are `element(index)`."""
    node = graph.over(axes := tuple(map(index.variable, shape)), element(axes), dtype)
    return graph.zeros_like(node) if ZERO in shape else node


class _Batcher(Cloner):
    def __init__(self, roots: Sequence[Node], batch: Batch, scope: Scope | None) -> None:
        super().__init__(roots, batch.stacks, scope)
        self._batch, self.mapped = batch, self.varying(batch.stacks)
        self._masks: dict[Scope, Node] = {}
        """For a region that runs for only some examples: whether it does, for each."""
        self._results: dict[Node, list[Node]] = {}

    def visit(self, node: Node) -> Node:
        match node:
            case Loop():
                return self._loop(node)
            case Cond() if node.predicate in self.mapped:
                self._results[node] = self._select(node)
                return node
            case Cond():
                return self._cond(node)
            case GetResult(producer=producer, position=position) if producer in self._results:
                return self._results[producer][position]
            case _ if node not in self.mapped or isinstance(node, Checkpoint):
                return self.clone(node)
            case CustomVJP():
                return self._custom(node)
            case ScanOutput():
                return self._scan_output(node)
        return self._with_axis(node)

    def _with_axis(self, node: Node) -> Node:
        example = index.variable(self._batch.size)
        new = self.clone(node, functools.partial(self._indexed, example, node.scope))
        shape = (self._batch.size, *node.shape)
        match node, new:
            case _, Compute() if ZERO in shape:
                return self.graph(node).full(shape, 0, node.dtype)
            case _, Compute():
                return replace(new, shape=shape, axes=(example, *new.axes))
            case Scatter(base=base), Scatter():
                domain, position = (example, *new.domain), (example, *new.index)
                base = self._stacked(base, self.graph(node))
                return replace(new, shape=shape, base=base, domain=domain, index=position)
            case _, Scan():
                return replace(new, shape=shape, axes=(example, *new.axes), axis=new.axis + 1)
        return replace(new, shape=shape)

    def _indexed(self, example: Expr, scope: Scope | None, old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and source_of(old) in self.mapped:
            args = [example, *args]
        elif isinstance(old, Assert):
            is_idle = build.apply("not", self._runs(scope, example))
            args = [build.apply("or", is_idle, args[0]), args[1]]
        new = self.load(old, args)
        return build.started_if(new, self._runs(scope, example)) if isinstance(new, While) else new

    def _runs(self, scope: Scope | None, example: Expr) -> Expr:
        """The condition that the nodes of `scope` count for `example`."""
        mask = next((self._masks[x] for x in enclosing(scope) if x in self._masks), None)
        return TRUE if mask is None else build.load(mask, (example,))

    def _stacked(self, node: Node, graph: GraphBuilder) -> Node:
        new = self.new(node)
        return new if node in self.mapped else self._batch.broadcast(new, graph)

    def _number(self, control: Expr | Node, example: Expr) -> Expr:
        """The value for `example` of a size, or of a node with one element."""
        if isinstance(control, Expr):
            return control
        position = (example,) * (control in self.mapped) + (ZERO,) * len(control.shape)
        return build.load(self.new(control), position)

    def _per_example(self, graph: GraphBuilder, element: Callable[[Expr], Expr]) -> Node:
        return tabulated(graph, (self._batch.size,), lambda i: element(i[0]))

    def _scan_output(self, node: ScanOutput) -> Node:
        count, *rest = node.shape
        rows = replace(self.clone(node), shape=(count, self._batch.size, *rest))
        shape = (self._batch.size, *node.shape)
        return tabulated(self.graph(node), shape, lambda i: build.load(rows, (i[1], i[0], *i[2:])))

    def _loop(self, loop: Loop) -> Node:
        if loop.count in self.mapped or loop.condition in self.mapped:
            return self._masked_loop(loop)
        self.run(loop.body)
        return self._with_states(loop)

    def _with_states(self, loop: Loop) -> Loop:
        """The clone of `loop`, whose body has been visited."""

        def like_states(nodes: Sequence[Node], graph: GraphBuilder) -> tuple[Node, ...]:
            pairs = zip(nodes, loop.carried, strict=True)
            return tuple(
                self._stacked(x, graph) if state in self.mapped else self.new(x)
                for x, state in pairs
            )

        yields = like_states(loop.yields, GraphBuilder(loop.origin, self.body(loop.body)))
        initial = like_states(loop.initial, self.graph(loop))
        return replace(self.clone(loop), initial=initial, yields=yields)

    def _masked_loop(self, loop: Loop) -> Node:
        """Runs until the last example is done. An early exit adds a state: who is still going."""
        body = self.body(loop.body)
        outer, inner = self.graph(loop), GraphBuilder(loop.origin, body)

        def reaches(step: Expr, example: Expr) -> Expr:
            return build.apply("lt", step, self._number(loop.count, example))

        starts = self._per_example(
            outer, lambda b: build.all_of([self._runs(loop.scope, b), reaches(ZERO, b)])
        )
        going = LoopCarried(starts.shape, BOOL, scope=body) if loop.condition else starts
        mask = self._masks[loop.body] = self._per_example(
            inner, lambda b: build.all_of([build.load(going, (b,)), reaches(body.counter, b)])
        )
        self.run(loop.body)
        new = _with_mask(self._with_states(loop), mask, inner)
        if isinstance(loop.count, Node):
            counts = self._per_example(
                outer, lambda b: masked(build.load(starts, (b,)), self._number(loop.count, b))
            )
            new = replace(new, count=self._batch.reduced("maximum", counts, outer))
        if (condition := loop.condition) is None:
            return new

        def goes_on(b: Expr) -> Expr:
            wants = build.cast(self._number(condition, b), BOOL)
            return build.all_of([build.load(mask, (b,)), wants, reaches(add(body.counter, 1), b)])

        after = self._per_example(inner, goes_on)
        any_left = build.load(self._batch.reduced("maximum", after, inner), ())
        return replace(
            new,
            carried=(*new.carried, going),
            initial=(*new.initial, starts),
            yields=(*new.yields, after),
            condition=inner.over((), any_left, INT64),
        )

    def _cond(self, cond: Cond) -> Node:
        pairs = zip(*cond.yields, strict=True)
        varies = [not self.mapped.isdisjoint(pair) for pair in pairs]
        yields = []
        for branch, results in zip(bodies(cond), cond.yields, strict=True):
            self.run(branch)
            graph, own = (
                GraphBuilder(cond.origin, self.body(branch)),
                zip(results, varies, strict=True),
            )
            yields.append(tuple(self._stacked(x, graph) if v else self.new(x) for x, v in own))
        return replace(self.clone(cond), yields=tuple(yields))

    def _select(self, cond: Cond) -> list[Node]:
        """The results of a `Cond` whose predicate varies."""
        graph = self.graph(cond)
        predicate = self._stacked(cond.predicate, graph)
        pairs = zip(self._branch(cond, 0), self._branch(cond, 1), strict=True)
        return [_chosen(predicate, first, second, graph) for first, second in pairs]

    def _branch(self, cond: Cond, number: int) -> list[Node]:
        """The results of one branch if some example takes it, and otherwise zeros."""
        graph, branch = self.graph(cond), cond.branches[number]

        def takes(example: Expr) -> Expr:
            holds = self._number(cond.predicate, example)
            holds = build.apply("not", holds) if number else holds
            return build.all_of([self._runs(cond.scope, example), holds])

        mask = self._masks[branch] = self._per_example(graph, takes)
        is_taken = self._batch.reduced("maximum", mask, graph)
        self.run(branch)
        scopes = self.body(branch), Scope(ZERO, False, graph.scope)
        inner, other = (GraphBuilder(cond.origin, scope) for scope in scopes)
        results = tuple(self._stacked(x, inner) for x in cond.yields[number])
        yields = results, tuple(map(other.zeros_like, results))
        new = Cond((), BOOL, is_taken, scopes, yields, origin=cond.origin, scope=graph.scope)
        return [GetResult(x.shape, x.dtype, new, n, scope=new.scope) for n, x in enumerate(results)]

    def _custom(self, node: CustomVJP) -> Node:
        outputs = tuple(self._stacked(x, self.graph(node)) for x in node.outputs)
        rule = functools.partial(_batched_rule, node.rule, [x in self.mapped for x in node.inputs])
        return replace(self.clone(node), outputs=outputs, rule=rule)


def _chosen(mask: Node, first: Node, second: Node, graph: GraphBuilder) -> Node:
    """`first` for the examples where `mask` holds, and `second` for the others."""

    def element(i: Shape) -> Expr:
        options = build.load(first, i), build.load(second, i)
        return build.apply("where", build.load(mask, i[:1]), *options)

    return tabulated(graph, first.shape, element)


def _with_mask(loop: Loop, mask: Node, graph: GraphBuilder) -> Loop:
    """`loop`, in which only the examples of `mask` update their states."""
    if isinstance(loop, SumLoop):
        terms = tuple(_chosen(mask, x, graph.zeros_like(x), graph) for x in loop.terms)
        sums = map(graph.total, zip(loop.carried, terms, strict=True))
        return replace(loop, terms=terms, yields=tuple(sums))
    pairs = zip(loop.yields, loop.carried, strict=True)
    return replace(loop, yields=tuple(_chosen(mask, new, old, graph) for new, old in pairs))


def _batched_rule(
    rule: _Rule,
    are_mapped: Sequence[bool],
    cotangents: Sequence[Node],
    outputs: Sequence[Node],
    inputs: Sequence[Node],
    scope: Scope | None,
) -> list[Node | None]:
    """A custom VJP, traced for one example and batched. A shared input gets the examples' sum."""
    batch, graph = Batch(outputs[0].shape[0]), GraphBuilder(None, scope)
    given = [[*map(batch.example_of, nodes)] for nodes in (cotangents, outputs)]
    operands = [batch.example_of(x) if v else x for x, v in zip(inputs, are_mapped, strict=True)]
    parts = {n: x for n, x in enumerate(rule(*given, operands, scope)) if x is not None}
    found: list[Node | None] = [None] * len(inputs)
    for n, stack in zip(parts, batch.stacked([*parts.values()], graph), strict=True):
        stack = stack or batch.broadcast(parts[n], graph)
        found[n] = stack if are_mapped[n] else batch.reduced("add", stack, graph)
    return found
