"""Finds the scans whose steps compose: those that are associative, or affine in their states."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from jitnet.compiler.analysis.loops import carried_states, inner_loops
from jitnet.compiler.ir.dtypes import BOOL, is_float, is_half
from jitnet.compiler.ir.expr import TRUE, Apply, Carry, Const, Expr, Load, const, serials, walk
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rewrite

Slopes: TypeAlias = dict[Expr, Expr]
"""The coefficient of each state that an affine expression reads."""

_ON_BOOLS = {"and": "minimum", "or": "maximum"}


class State(NamedTuple):
    """One state of a scan kernel."""

    carry: Carry
    initial: Expr
    update: Expr
    """Its next value, in terms of the carries."""
    before: Expr
    """The expression of the kernel that `carry` stands for."""
    load: Load
    """The load of the previous step within that."""


def carried_values(kernel: Kernel) -> dict[Expr, Store]:
    """Each expression that is what a scan's previous step has stored, in all steps but the first.

    That is a load, or the choice between one and an initial value.
    """
    carried = carried_states(kernel)
    parts = walk(kernel.roots, lambda x: () if _loaded(x) in carried else x.args)
    return {x: carried[load] for x in parts if (load := _loaded(x)) and load in carried}


def _loaded(expr: Expr) -> Load | None:
    match expr:
        case Apply("where", (condition, Load() as load, _)) if condition is load.mask:
            return load
    return expr if isinstance(expr, Load) else None


def states_of(kernel: Kernel) -> list[State]:
    """The states that the steps of a scan read."""
    carried = carried_values(kernel)
    carries = {x: Carry(next(serials), x.dtype) for x in carried}
    updates = rewrite((store.value for store in carried.values()), done=dict(carries.items()))
    return [
        State(carry, const(0, x.dtype) if x is load else x.args[2], update, x, load)
        for (x, carry), update in zip(carries.items(), updates, strict=True)
        if (load := _loaded(x))
    ]


def as_monoid(state: State, carries: Collection[Carry]) -> tuple[str, Expr] | None:
    """The reduction and its term, if the update only combines the state with a term.

    A float product is left out, since that of a chunk may overflow where the scan does not.
    """
    match state.update:
        case Apply(op, (first, second), dtype) if state.carry in (first, second):
            op, term = (
                _ON_BOOLS.get(op, "") if dtype == BOOL else op,
                second if first is state.carry else first,
            )
            is_reduction = op in ("add", "maximum", "minimum") or (
                op == "mul" and not is_float(dtype)
            )
            return (op, term) if is_reduction and term.free.isdisjoint(carries) else None
    return None


class Monoid(NamedTuple):
    """A state whose update is `op(state, term)`."""

    state: State
    op: str
    term: Expr


def monoids_of(kernel: Kernel) -> list[Monoid]:
    """The states of a plain scan, if all are monoids of at least 32 bits; or else none."""
    is_plain = all(store.mask is TRUE for store in kernel.stores) and not inner_loops(kernel)
    states = states_of(kernel) if is_plain and not kernel.ragged else []
    carries = {state.carry for state in states}
    found = [Monoid(x, *parts) for x in states if (parts := as_monoid(x, carries))]
    is_all = len(found) == len(states) and all(x.dtype.itemsize >= 4 for x in carries)
    return found if is_all else []


def slopes_of(states: Sequence[State], carries: Collection[Carry]) -> list[Slopes] | None:
    """The Jacobian of the updates of `states`, if they are affine and read no other `carries`."""
    if not all(is_float(x.carry.dtype) and not is_half(x.carry.dtype) for x in states):
        return None
    found: dict[Expr, Slopes] = {x.carry: {x.carry: const(1, x.carry.dtype)} for x in states}
    updates = [x.update for x in states]
    for expr in walk(updates, lambda x: () if x.free.isdisjoint(carries) else _operands(x)):
        if expr not in found and not expr.free.isdisjoint(carries):
            if (slopes := _slopes(expr, [found.get(x, {}) for x in _operands(expr)])) is None:
                return None
            found[expr] = slopes
    return [found.get(update, {}) for update in updates]


def _operands(expr: Expr) -> Sequence[Expr]:
    match expr:
        case Apply(
            "where", (Apply("ne", (x, Const(value=0))), Apply("mul", factors) as y, Const(value=0))
        ):
            return [y] if x in factors else expr.args  # `mul_no_nan`, which is a product
    return expr.args


def _slopes(expr: Expr, operands: list[Slopes]) -> Slopes | None:
    def each(op: str, slopes: Slopes, *others: Expr) -> Slopes:
        return {x: build.apply(op, slope, *others) for x, slope in slopes.items()}

    def both(op: str, left: Slopes, right: Slopes, *condition: Expr) -> Slopes:
        zero = const(0, expr.dtype)
        pairs = ((x, left.get(x, zero), right.get(x, zero)) for x in left | right)
        return {x: build.apply(op, *condition, *pair) for x, *pair in pairs}

    match expr, operands:
        case Apply("where"), [product]:
            return product
        case Apply("where", (condition, _, _)), [tested, left, right] if not tested:
            return both("where", left, right, condition)
        case Apply("add" | "sub" as op), [left, right]:
            return both(op, left, right)
        case Apply("neg"), [slopes]:
            return each("neg", slopes)
        case Apply("mul" | "div" as op, (_, factor)), [slopes, constant] if not constant:
            return each(op, slopes, factor)
        case Apply("mul", (factor, _)), [constant, slopes] if not constant:
            return each("mul", slopes, factor)
    return None
