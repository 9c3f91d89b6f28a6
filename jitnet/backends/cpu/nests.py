"""The map, row and ordered schedules: a nest of loops, with one of them across the lanes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from jitnet.backends.cpu import lanes, sorting
from jitnet.backends.cpu.grids import Axis, Grid
from jitnet.backends.cpu.source import Function
from jitnet.backends.cpu.targets import Target
from jitnet.backends.cpu.writer import Writer
from jitnet.compiler import loops, polynomials
from jitnet.compiler.ir import TRUE, Const, Expr, Fold, Load, Reduce, Var, const, walk
from jitnet.compiler.program import Kernel
from jitnet.compiler.rewriting import rebuild, rewrite, substitute
from jitnet.compiler.simplification import is_costly
from jitnet.compiler.sizes import estimate

_SHORT = 4096  # an innermost axis up to this length is left whole, where there are others to share


def schedule(kernel: Kernel, target: Target) -> tuple[str, Function, Grid]:
    """The name of the schedule, the source, and the grid of tasks."""
    kernel = loops.merge_reductions(kernel)
    inner = [p for p in loops.moving_parts(kernel.roots) if isinstance(p, Reduce | Fold)]
    name = "ordered" if kernel.ordered else "row" if inner else "map"
    across = _across(kernel)
    # Rows are the axes that every inner loop depends on. The others must lie inside them.
    rows = [
        axis for axis in kernel.axes if all(axis in loop.free for loop in _outermost(inner, kernel))
    ]
    if kernel.ordered:
        rows = [axis for axis in kernel.axes if axis not in kernel.ordered]
        order = sorted(kernel.axes, key=lambda axis: axis is across)
        order = [*rows, *kernel.ordered] if kernel.sorts else order
    else:
        order = sorted(kernel.axes, key=lambda axis: (axis not in rows, axis is across))
    if len(kernel.axes) == len(rows) + 1 and not kernel.ordered:
        kernel = _along_one_variable(kernel, order[-1])
    writer = Writer(kernel, kernel.roots, target)
    if order and order[-1] not in rows and across not in rows and not kernel.ordered:
        writer.kept = _worth_keeping(kernel, order[-1])
    shared, waiting = _shared(rows), list(kernel.stores * (not kernel.sorts))
    with ExitStack() as nest:
        for axis in order[: len(order) - kernel.sorts]:
            writer.hoist(kernel.roots)
            if axis not in rows and not kernel.ordered:  # a row's own results are stored once
                for store in [s for s in waiting if s.index[0].free <= {*rows, *kernel.counters}]:
                    writer.store(store)
                    waiting.remove(store)
            wide = 2 if axis in rows and len(rows) < len(order) else 4
            width = lanes.width(kernel.roots, axis, target, wide) if axis is across else 1
            task = (Axis(axis.extent, width), shared.index(axis)) if axis in shared else None
            nest.enter_context(writer.loop(axis, "i", width, shared=task))
        if kernel.sorts:
            sorting.write(writer, kernel)
        for store in waiting:
            writer.store(store)
    return name, writer.function, Grid(tuple(writer.function.axes.values()), _work(kernel))


def _outermost(inner: Sequence[Expr], kernel: Kernel) -> list[Expr]:
    """The inner loops that lie in no other."""
    return [loop for loop in inner if loop.free <= {*kernel.axes, *kernel.counters}]


def _shared(rows: Sequence[Var]) -> list[Var]:
    if len(rows) > 1 and isinstance(last := rows[-1].extent, Const) and last.value <= _SHORT:
        outer = [axis.extent for axis in rows[:-1]]
        if estimate(*outer) >= 16 and (
            last.value <= 256 or all(isinstance(n, Const) for n in outer)
        ):
            return list(rows[:-1])
    return list(rows)


def _across(kernel: Kernel) -> Var | None:
    """The axis that is cheapest to run across lanes, unless scalar code is cheaper still."""
    roots = kernel.roots

    def cost(axis: Var | None) -> float:
        return lanes.costs([*roots, *(Load(s.target, s.index, TRUE) for s in kernel.stores)], axis)

    def can_span(axis: Var) -> bool:
        steps = (polynomials.stride(store.index[0], axis) for store in kernel.stores)
        steady = all(step is not None and step.is_size for step in steps)
        masked = any(axis in store.mask.free for store in kernel.stores)
        return steady and not masked and axis not in kernel.ordered and lanes.can_span(roots, axis)

    candidates = [] if kernel.sorts else [axis for axis in reversed(kernel.axes) if can_span(axis)]
    return min([*candidates, None], key=cost)


def _along_one_variable(kernel: Kernel, along: Var) -> Kernel:
    """`kernel` with each reduction of a row running over the row's own variable.

    What the reductions and the stores have in common then shows as one expression.
    """

    def renamed(old: Expr, args: list[Expr]) -> Expr:
        match new := rebuild(old, args):
            case Reduce(op, (var,), body) if var.extent is along.extent and new.free <= outside:
                return Reduce(op, (along,), substitute([body], {var: along})[0])
        return new

    outside = {*kernel.axes, *kernel.counters} - {along}
    return kernel.with_roots(rewrite(kernel.roots, renamed, enter=lambda expr: expr.reads))


def _worth_keeping(kernel: Kernel, along: Var) -> dict[Expr, Var]:
    """The costly values that more than one pass over a row computes."""
    reductions = (p for p in loops.moving_parts(kernel.roots) if isinstance(p, Reduce))
    passes = [kernel.roots, *([r.body] for r in reductions if r.over == (along,))]
    outside = {*kernel.axes, *kernel.counters}
    found = Counter(
        expr
        for roots in passes
        for expr in walk(roots, lambda e: e.args if along in e.free else ())
        if is_costly(expr) and along in expr.free and expr.free <= outside
    )
    return {expr: along for expr, count in found.items() if count > 1}


def _work(kernel: Kernel) -> tuple[Expr, ...]:
    """Rough simple operations for the whole kernel."""
    parts = [part for part in loops.moving_parts(kernel.roots) if part.reads]
    points = polynomials.product(axis.extent for axis in kernel.axes)
    for part in parts:
        lengths = [
            var.extent for var in part.free if isinstance(var, Var) and var not in kernel.counters
        ]
        steps = polynomials.product(n if n.is_size else const(estimate(n)) for n in lengths)
        points = polynomials.add(points, polynomials.mul(steps, 8 if is_costly(part) else 1))
    return (polynomials.mul(points, 32 if kernel.sorts else 1),)
