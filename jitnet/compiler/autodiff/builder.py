"""Small constructors for the nodes of a backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from jitnet.compiler.ir.dtypes import BOOL, FLOAT32, DType, is_half
from jitnet.compiler.ir.expr import Carry, Expr, const
from jitnet.compiler.ir.graph import Compute, GetResult, Node, Origin, Scan, Scatter, Scope, Shape
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import substitute


def widened(value: Expr) -> Expr:
    """`value` in the type that it computes in."""
    return build.cast(value, FLOAT32) if is_half(value.dtype) else value


def read(node: Node, position: Sequence[Expr]) -> Expr:
    """An element of `node`, ready for arithmetic."""
    return widened(build.load(node, tuple(position)))


def masked(condition: Expr, value: Expr) -> Expr:
    """`value` where `condition` holds, and zero elsewhere."""
    return build.apply("where", condition, value, const(0, value.dtype))


def summed(terms: Iterable[Expr]) -> Expr:
    """The sum of one term or more, from the first to the last."""
    return functools.reduce(functools.partial(build.apply, "add"), terms)


def freshen(loops: Sequence[Expr], *roots: Expr) -> tuple[list[Expr], list[Expr]]:
    """New variables for `loops`, and `roots` in terms of them.

    A gradient sums over what was an axis, and keeps what was summed. Were the variables the same,
    fusion could put a sum inside a loop over the sum's own variable.
    """
    new = [index.variable(build.extent(var)) for var in loops]
    return new, substitute(roots, dict(zip(loops, new, strict=True)))


@dataclass(frozen=True)
class GraphBuilder:
    """Makes nodes in one scope, credited to one op."""

    origin: Origin | None
    scope: Scope | None

    def over(self, axes: Sequence[Expr], body: Expr, dtype: DType | None = None) -> Compute:
        """`body` over variables that it already uses."""
        body = build.cast(body, body.dtype if dtype is None else dtype)
        shape = tuple(map(build.extent, axes))
        return Compute(shape, body.dtype, tuple(axes), body, origin=self.origin, scope=self.scope)

    def stored(self, axes: Sequence[Expr], body: Expr) -> Expr:
        """`body`, as a read of a node of its own."""
        return build.load(self.over(axes, body), tuple(axes))

    def like(self, node: Node, element: Callable[[Shape], Expr]) -> Compute:
        """A node of the shape and type of `node`."""
        axes = tuple(map(index.variable, node.shape))
        return self.over(axes, element(axes), node.dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Compute:
        """One number everywhere."""
        return self.over([index.variable(size) for size in shape], const(value, dtype))

    def zeros_like(self, node: Node) -> Compute:
        """The gradient of a node that nothing depends on."""
        return self.full(node.shape, 0, node.dtype)

    def total(self, nodes: Sequence[Node]) -> Node:
        """The elementwise sum of `nodes`."""
        if len(nodes) == 1:
            return nodes[0]
        return self.like(nodes[0], lambda i: summed(read(node, i) for node in nodes))

    def scatter(
        self, base: Node, domain: Shape, position: Shape, value: Expr, mask: Expr, op: str | None
    ) -> Scatter:
        """`base` with `value` merged in."""
        update = domain, position, build.cast(value, base.dtype), mask, op
        return Scatter(base.shape, base.dtype, base, *update, origin=self.origin, scope=self.scope)

    def scan(
        self, axes: Shape, axis: int, states: tuple[Carry, ...], initial: Shape, following: Shape
    ) -> Scan:
        """A recurrence along one of `axes`."""
        shape, steps = tuple(map(build.extent, axes)), (states, initial, following)
        return Scan(shape, BOOL, axes, axis, *steps, origin=self.origin, scope=self.scope)

    def state(self, scan: Scan, position: int) -> GetResult:
        """One result of a scan."""
        return GetResult(scan.shape, scan.states[position].dtype, scan, position, scope=self.scope)
