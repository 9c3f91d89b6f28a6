"""Constructors for the expressions and nodes that normalization and autodiff add."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from jitnet.compiler.ir.dtypes import BOOL, FLOAT32, DType, arithmetic_type, is_half
from jitnet.compiler.ir.expr import Carry, Expr, const
from jitnet.compiler.ir.graph import (
    Compute,
    GetResult,
    LoopCarried,
    Node,
    Origin,
    Scan,
    Scatter,
    Scope,
    Shape,
    SumLoop,
)
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import substitute


def widened(value: Expr) -> Expr:
    """Cast a low-precision float to float32."""
    return build.cast(value, FLOAT32) if is_half(value.dtype) else value


def read(node: Node, position: Sequence[Expr]) -> Expr:
    """Load an element of `node`, widened for arithmetic."""
    return widened(build.load(node, tuple(position)))


def masked(condition: Expr, value: Expr) -> Expr:
    """`value` where `condition` holds, and zero elsewhere."""
    return build.apply("where", condition, value, const(0, value.dtype))


def freshen(loops: Sequence[Expr], *roots: Expr) -> tuple[list[Expr], list[Expr]]:
    """Return fresh variables for `loops`, and `roots` rewritten to use them.

    A VJP reduces over the primal's axes, and keeps its reduction variables as axes. If it reused
    them, fusion could nest a reduction inside a loop over the same variable.
    """
    new, values = [], dict[Expr, Expr]()
    for var in loops:  # an extent may depend on the variables before it
        values[var] = index.variable(*substitute([build.extent(var)], values))
        new.append(values[var])
    return new, substitute(roots, values)


@dataclass(frozen=True)
class GraphBuilder:
    """Creates nodes with one scope and one origin."""

    origin: Origin | None
    scope: Scope | None

    def over(self, axes: Sequence[Expr], body: Expr, dtype: DType | None = None) -> Compute:
        """The node `out[axes] = body`."""
        body = build.cast(body, body.dtype if dtype is None else dtype)
        shape = tuple(map(build.extent, axes))
        return Compute(shape, body.dtype, tuple(axes), body, origin=self.origin, scope=self.scope)

    def outline(self, axes: Sequence[Expr], body: Expr) -> Expr:
        """Outline `body` as a node over `axes`, and return a load of it."""
        return build.load(self.over(axes, body), tuple(axes))

    def like(self, node: Node, element: Callable[[Shape], Expr]) -> Compute:
        """A node with the shape and type of `node`, whose elements are `element(index)`."""
        axes = tuple(map(index.variable, node.shape))
        return self.over(axes, element(axes), node.dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Compute:
        return self.over([index.variable(size) for size in shape], const(value, dtype))

    def zeros_like(self, node: Node) -> Compute:
        return self.full(node.shape, 0, node.dtype)

    def total(self, nodes: Sequence[Node]) -> Node:
        """The elementwise sum of `nodes`."""
        if len(nodes) == 1:
            return nodes[0]
        return self.like(nodes[0], lambda i: build.combine("add", (read(x, i) for x in nodes)))

    def scatter(
        self, base: Node, domain: Shape, position: Shape, value: Expr, mask: Expr, op: str | None
    ) -> Scatter:
        """`base`, with `value` combined by `op` into `position` at each index of `domain`."""
        update = domain, position, build.cast(value, base.dtype), mask, op
        return Scatter(base.shape, base.dtype, base, *update, origin=self.origin, scope=self.scope)

    def scan(
        self, axes: Shape, axis: int, states: tuple[Carry, ...], initial: Shape, yields: Shape
    ) -> Scan:
        """A recurrence along one of `axes`."""
        shape, steps = tuple(map(build.extent, axes)), (states, initial, yields)
        return Scan(shape, BOOL, axes, axis, *steps, origin=self.origin, scope=self.scope)

    def sums(self, body: Scope, count: Expr | Node, terms: Sequence[Node]) -> list[Node]:
        """The sum of each of `terms`, which are nodes of `body`, over `count` iterations."""
        states = tuple(LoopCarried(x.shape, arithmetic_type(x.dtype), scope=body) for x in terms)
        inner = GraphBuilder(self.origin, body)
        yields = tuple(map(inner.total, zip(states, terms, strict=True)))
        parts = body, count, states, tuple(map(self.zeros_like, states)), yields, None, (*terms,)
        loop = SumLoop((), BOOL, *parts, origin=self.origin, scope=self.scope)
        totals = (
            GetResult(x.shape, x.dtype, loop, n, scope=self.scope) for n, x in enumerate(states)
        )
        return [self.like(x, partial(read, y)) for x, y in zip(terms, totals, strict=True)]

    def state(self, scan: Scan, position: int) -> GetResult:
        """One result of a scan."""
        return GetResult(scan.shape, scan.states[position].dtype, scan, position, scope=self.scope)
