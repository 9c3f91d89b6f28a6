"""The JVP of scalar expressions: the chain rule forwards, with the partials in `PRIMITIVES`.

    sum(a[k] * b[k] for k)    ->    sum(da[k] * b[k] for k) + sum(a[k] * db[k] for k)

A tangent that is sure to be zero is None. A low-precision float has a float32 tangent.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.contraction import operands_of
from jitnet.compiler.autodiff.scalar import float_parts, primitive_vjp
from jitnet.compiler.ir.dtypes import arithmetic_type, is_float
from jitnet.compiler.ir.expr import (
    Apply,
    Carry,
    Expr,
    Fold,
    FoldResult,
    Load,
    Reduce,
    const,
    loads,
    serials,
    walk,
)
from jitnet.compiler.ir.graph import Node, source_of
from jitnet.compiler.normalize.builder import freshen, masked, widened
from jitnet.compiler.normalize.folds import as_fold, serialized
from jitnet.compiler.symbolic import build


class Recurrence(NamedTuple):
    """The states of a fold or a scan, followed by the tangents of the floats among them."""

    states: tuple[Carry, ...]
    initial: tuple[Expr, ...]
    yields: tuple[Expr, ...]
    slots: dict[int, int]
    """For the position of a state, that of its tangent."""


class Tangents:
    """Gives the tangent of an expression, from those of the `nodes` and `states` that it reads.

    `primals` maps subexpressions to loads of their saved values, which need no recomputing.
    """

    def __init__(
        self,
        nodes: Mapping[Node, Node],
        primals: Mapping[Expr, Expr] | None = None,
        states: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self._nodes, self._primals, self._states = nodes, primals or {}, states or {}
        self._done: dict[Expr, Expr | None] = dict(self._states)
        self._live = set(self._states)
        self._folds: dict[Fold, tuple[Fold, dict[int, int]]] = {}

    def of(self, root: Expr) -> Expr | None:
        """The tangent of `root`."""

        def parts(expr: Expr) -> list[Expr]:
            is_stopped = isinstance(expr, Apply) and expr.op == "stop_gradient"
            return [] if is_stopped or expr in self._done else float_parts(expr)

        for expr in walk([root] if is_float(root.dtype) else [], parts):
            if expr not in self._done:
                self._done[expr] = self._rule(expr)
                self._live.update([] if self._done[expr] is None else [expr])
        return self._done.get(root)

    def or_zero(self, root: Expr) -> Expr:
        """The tangent of the float `root`, even if it is zero."""
        return self.of(root) or const(0, arithmetic_type(root.dtype))

    def recurrence(
        self, states: Sequence[Carry], initial: Sequence[Expr], yields: Sequence[Expr]
    ) -> Recurrence:
        """The recurrence that carries each state's tangent beside it."""
        floats = [n for n, state in enumerate(states) if is_float(state.dtype)]
        carries = {states[n]: Carry(next(serials), widened(states[n]).dtype) for n in floats}
        inner = Tangents(self._nodes, None, {**self._states, **carries})  # type: ignore[dict-item]
        return Recurrence(
            (*states, *carries.values()),
            (*initial, *(self.or_zero(initial[n]) for n in floats)),
            (*yields, *(inner.or_zero(yields[n]) for n in floats)),
            {n: slot for slot, n in enumerate(floats, len(states))},
        )

    def _rule(self, expr: Expr) -> Expr | None:
        match expr:
            case Load(_, position, mask):
                tangent = self._nodes.get(source_of(expr))
                return widened(build.load(tangent, position, mask)) if tangent else None
            case Reduce() | FoldResult() if not self._varies(expr):
                return None
            case Reduce("add"):
                return self._sum(expr)
            case Reduce("mul"):
                return self.of(as_fold(expr))
            case Reduce():
                return self._extremum(expr)
            case FoldResult(fold, position):
                joint, slots = self._fold(fold)
                return FoldResult(joint, slots[position])
        return None if self._live.isdisjoint(expr.args) else self._primitive(expr)

    def _varies(self, loop: Expr) -> bool:
        reads = any(source_of(load) in self._nodes for load in loads(loop))
        return reads or not loop.free.isdisjoint(self._states)

    def _primitive(self, expr: Expr) -> Expr | None:
        match expr:
            case Apply("cast", (value,)):
                return build.cast(self.or_zero(value), arithmetic_type(expr.dtype))
            case Apply("where", (condition, first, second)):
                return build.apply("where", condition, self.or_zero(first), self.or_zero(second))
        # A partial is a scalar, so multiplying by it is its own transpose.
        result = self._primals.get(expr, expr)
        return _total(
            part
            for operand in dict.fromkeys(expr.args)
            if operand in self._live
            for arg, part in primitive_vjp(expr, self.or_zero(operand), result, self._live)
            if arg is operand
        )

    def _sum(self, reduction: Reduce) -> Expr | None:
        """One sum for each factor that varies, so that a contraction gives contractions."""
        factors = operands_of("mul", reduction.body)
        terms = (
            build.combine("mul", [*factors[:n], tangent, *factors[n + 1 :]])
            for n, factor in enumerate(factors)
            if (tangent := self.of(factor))
        )
        return _total(_over(reduction, "add", term) for term in terms)

    def _extremum(self, reduction: Reduce) -> Expr | None:
        """The mean of the tangents of the terms that tie."""
        if (tangent := self.of(reduction.body)) is None:
            return None
        # A term that is recomputed must have the same bits each time, or none might be the result.
        term = serialized(reduction.body)
        result = self._primals.get(reduction) if term is reduction.body else None
        ties = build.apply("eq", term, result or _over(reduction, reduction.op, term))
        count = _over(reduction, "add", build.cast(ties, tangent.dtype))
        total = _over(reduction, "add", masked(ties, tangent))
        return build.apply("div", total, build.apply("maximum", count, const(1, count.dtype)))

    def _fold(self, fold: Fold) -> tuple[Fold, dict[int, int]]:
        if fold not in self._folds:
            joint = self.recurrence(fold.states, fold.initial, fold.yields)
            parts = joint.states, joint.initial, joint.yields
            self._folds[fold] = type(fold)(fold.counter, *parts), joint.slots
        return self._folds[fold]


def _over(reduction: Reduce, op: str, term: Expr) -> Expr:
    """The reduction of `term` by `op`, over the ranges of `reduction`."""
    over, [term] = freshen(reduction.over, term)
    return build.reduce(op, over, term)


def _total(terms: Iterable[Expr]) -> Expr | None:
    return build.combine("add", listed) if (listed := list(terms)) else None
