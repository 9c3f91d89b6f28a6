"""Outlines parts of one node's body as stages, and shares those that are equal up to renaming."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import FALSE, TRUE, ZERO, Expr, Load, Reduce, Var, const, variables
from jitnet.compiler.ir.graph import Compute, Cond, GetResult, Node, Scope
from jitnet.compiler.normalize import ragged
from jitnet.compiler.normalize.builder import GraphBuilder, freshen, masked
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.renaming import Renaming

NO_BOUND = (
    "the gradient of a product or a fold needs a bound on each range whose length is read from "
    "data; give it one, as in jl.minimum(length, most)"
)


class Stager:
    """The stages of `node` so far."""

    def __init__(self, node: Compute, graph: GraphBuilder, for_gradient: bool) -> None:
        self.node, self.graph, self.for_gradient = node, graph, for_gradient
        self._counters = node.body.free.difference(node.axes)
        self._stages: dict[Hashable, tuple[Node, tuple[Var, ...]]] = {}
        self._hazards: list[Expr] = []
        self.nested: set[Node] = set()
        """The stages that the variable of an inner loop indexes."""
        self.has_gained = False
        """Whether more was done than canonicalization would do, which outlines each reduction."""

    def is_nested(self, expr: Expr) -> bool:
        """Whether `expr` reads the variable of an inner loop."""
        return not expr.free <= {*self.node.axes, *self._counters}

    def can_stage(self, expr: Expr) -> bool:
        """Whether `expr` has rectangular axes, and reads no state of a fold."""
        return all(isinstance(x, Var) and x.extent.is_size for x in expr.free - self._counters)

    def axes_of(self, expr: Expr) -> list[Var]:
        """The axes that a stage for `expr` would have."""
        return [var for var in variables(expr) if var not in self._counters]

    def stage(self, expr: Expr) -> Expr:
        """A load of the node that holds `expr`, or `expr` itself if it cannot have one."""
        is_computed = expr.reads and not isinstance(expr, Load)
        return self.outlined(expr) if is_computed and self.can_stage(expr) else expr

    def outlined(self, expr: Expr) -> Expr:
        """A load of the node that holds `expr`, even if that is only a load itself."""
        names, axes = Renaming(), self.axes_of(expr)
        names.exprs(sorted(self._counters, key=lambda var: var.order))
        key, renamed = (*names.exprs([expr]), *names.buffers), names.variables(axes)
        self.has_gained |= key in self._stages and self.is_nested(expr)
        if key not in self._stages:
            self._stages[key] = self.graph.over(axes, expr), renamed
        node, order = self._stages[key]
        if self.is_nested(expr):
            self.nested.add(node)
        return build.load(node, tuple(axes[renamed.index(var)] for var in order))

    def assume(self, condition: Expr) -> None:
        """Makes the forward pass fall back to the original node unless `condition` always holds."""
        if not (self.for_gradient or (failure := build.apply("not", condition)) is FALSE):
            over, [failure] = freshen(self.axes_of(failure), failure)
            self._hazards.append(build.reduce("maximum", over, failure))

    def assume_finite(self, value: Expr) -> None:
        """Padding multiplies `value` by zero, which would spread a NaN or an infinity."""
        self.assume(build.apply("eq", build.apply("sub", value, value), const(0, value.dtype)))

    def pad_for_gemm(self, reduction: Reduce, skips_blocks: bool = False) -> ragged.Padding | None:
        """`ragged.pad_for_gemm`. A gradient has no fallback, so no range may overrun unnoticed."""
        padded = (ragged.pad_for_attention if skips_blocks else ragged.pad_for_gemm)(reduction)
        is_safe = padded and (padded.covers is TRUE or not self.for_gradient or self.is_checked)
        return padded if is_safe else None

    @cached_property
    def is_checked(self) -> bool:
        """Whether the node raises if one of its ranges overruns the axis that it indexes."""
        return ragged.is_checked(self.node.body)

    def speculated(self, expr: Expr, padded: ragged.Padding) -> Expr:
        """`expr` over the padded ranges. For a gradient, its GEMMs' operands are `cleared`."""
        return ragged.speculated(
            expr, padded, lambda x: self.cleared(x, padded) if self.for_gradient else x
        )

    def cleared(self, operand: Expr, padded: ragged.Padding) -> Expr:
        """`operand`, but zero in the columns that no row has, where it might not be finite."""
        inside = build.all_of([padded.inside, padded.is_row])
        if inside is TRUE or not (self.can_stage(inside) and self.can_stage(operand)):
            return operand
        if others := [var for var in self.axes_of(inside) if var not in operand.free]:
            rows, [inside] = freshen(others, inside)
            inside = self.outlined(build.reduce("maximum", rows, inside))
        if not isinstance(operand, Load):
            return masked(inside, operand)
        mask = build.all_of([operand.mask, inside])
        return self.outlined(build.load(operand.source, operand.index, mask))

    def checked(self, condition: Expr, value: Expr) -> Expr:
        """`value`, given `condition`. A gradient has no fallback, and so raises without it."""
        self.assume(condition)
        return build.asserted(condition, value, NO_BOUND) if self.for_gradient else value

    def finish(self, body: Expr) -> Node:
        """The node whose elements are `body`."""
        graph, staged = self.graph, self.graph.over(self.node.axes, body)
        if not self._hazards:
            return staged
        predicate = graph.over((), build.combine("or", self._hazards))
        branches = tuple(Scope(ZERO, False, graph.scope) for _ in range(2))
        yields = (replace(self.node, scope=branches[0]),), (staged,)
        parts = predicate, branches, yields
        cond = Cond((), BOOL, *parts, is_fallback=True, origin=graph.origin, scope=graph.scope)
        return GetResult(staged.shape, body.dtype, cond, 0, origin=graph.origin, scope=graph.scope)
