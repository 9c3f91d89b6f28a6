"""Loop outlining: moves the loops inside an element into nodes of their own, which have VJPs.

A reduction becomes a `Compute`, and a fold a `Scan`. Ragged ranges are padded to a bound:

    sum(x[k] for k < i)    becomes    sum(where(k < i, x[k], 0) for k < n)
"""

from __future__ import annotations

import functools

from jitnet.compiler.autodiff.builder import GraphBuilder, freshen
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Expr,
    Fold,
    FoldResult,
    Reduce,
    Var,
    const,
    loads,
    variables,
    walk,
)
from jitnet.compiler.ir.graph import Compute, Scan, source_of
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.errors import GradientError

_LOOPS = Reduce, FoldResult
_LOOSE_BOUND = 2**15 - 1  # a bound this large may be just the limit of an integer type
_USELESS_BOUND = 2**31 - 1
_NO_BOUND = (
    "a gradient needs a bound on each range whose length is read from data; "
    "give it one, as in jl.minimum(length, most)"
)


def inner_loops(root: Expr) -> list[Reduce | FoldResult]:
    """The outermost loops under `root` that can carry a gradient."""
    found = walk([root], lambda e: () if isinstance(e, _LOOPS) or not e.reads else e.args)
    return [e for e in found if isinstance(e, _LOOPS) and is_float(e.dtype)]


def is_elementary(node: Compute) -> bool:
    """Whether `node` has no loop, or is one rectangular reduction and nothing else."""
    body = node.body
    if isinstance(body, Reduce):
        return all(var.extent.is_size for var in body.over) and not inner_loops(body.body)
    return not inner_loops(body)


def outlined(node: Compute, graph: GraphBuilder) -> Compute:
    """Clone `node` with its outermost loops outlined. Canonicalization merges the duplicates."""
    body = node.body
    if isinstance(body, Reduce):
        over, term = _rectangular(body)
        inner = _outline(term, (*node.axes, *over), graph)
        return graph.over(node.axes, build.reduce(body.op, over, inner))
    return graph.over(node.axes, _outline(body, node.axes, graph))


def _outline(root: Expr, domain: tuple[Expr, ...], graph: GraphBuilder) -> Expr:
    done: dict[Expr, Expr] = {}
    scans: dict[Fold, Scan] = {}
    for loop in inner_loops(root):
        axes = [var for var in variables(loop) if var in domain]
        if isinstance(loop, Reduce):
            done[loop] = graph.outline(axes, loop)
        elif intervals.interval(loop.fold.counter.extent)[1] <= 0:
            done[loop] = _outline(loop.fold.initial[loop.position], domain, graph)
        else:
            if loop.fold not in scans:
                scans[loop.fold] = _as_scan(loop.fold, axes, graph)
            scan = scans[loop.fold]
            part = graph.state(scan, loop.position)
            runs = index.at_least(scan.shape[-1], 1)
            last = build.load(part, (*axes, sub(scan.shape[-1], 1)), runs)
            start = _outline(loop.fold.initial[loop.position], domain, graph)
            done[loop] = build.apply("where", runs, last, start)
    return rewrite([root], enter=lambda expr: expr.reads, done=done)[0]


def _as_scan(fold: Fold, axes: list[Var], graph: GraphBuilder) -> Scan:
    wider, within = _bounded(fold.counter, list(fold.yields))
    steps = substitute(fold.yields, {fold.counter: wider})
    [counter], (within, *steps) = freshen([wider], within, *steps)
    yields = tuple(_guarded(within, new, old) for new, old in zip(steps, fold.states, strict=True))
    return graph.scan((*axes, counter), len(axes), fold.states, fold.initial, yields)


def _rectangular(reduction: Reduce) -> tuple[list[Expr], Expr]:
    """Pad ragged ranges to fixed lengths. Returns them, and the body masked to the true ones."""
    over: list[Expr] = []
    body, inside = reduction.body, TRUE
    pending: list[Expr] = list(reduction.over)
    while pending:  # outermost first, since the length of a range may depend on those around it
        var, *pending = pending
        if isinstance(var, Var):
            wider, within = _bounded(var, [body])
            body, *pending = substitute([body, *pending], {var: wider})
            within = _guarded(inside, within, FALSE) if within.reads else within
            inside = build.all_of([inside, within])
            over.append(wider)
    neutral = const(identity(reduction.op, reduction.dtype), reduction.dtype)
    return over, _guarded(inside, body, neutral)


def _guarded(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """A `where` whose `value` touches no memory unless `condition` holds."""
    return build.apply("where", condition, substitute_where(value, {}, condition), otherwise)


def _bounded(var: Var, bodies: list[Expr]) -> tuple[Expr, Expr]:
    """A variable over a fixed range that covers `var`'s, and the mask of the true range."""
    if var.extent.is_size:
        return var, TRUE
    most, covered = intervals.symbolic_bound(var.extent, upper=True), TRUE
    if most is None or (var.extent.reads and estimate(most) >= _LOOSE_BOUND):
        if lengths := _lengths_along(var, bodies):
            # Only a masked load can overrun its axis, and the backward pass then raises.
            most = functools.reduce(index.maximum, lengths)
            covered = index.at_least(most, var.extent)
        elif most is None or estimate(most) >= _USELESS_BOUND:
            raise GradientError(_NO_BOUND)
    wider = index.variable(index.maximum(most, ZERO))
    within = index.at_least(var.extent, polynomials.add(wider, 1))
    return wider, build.asserted(covered, within, _NO_BOUND)


def _lengths_along(var: Var, bodies: list[Expr]) -> list[Expr]:
    """The lengths of the axes that `var` steps along."""
    return [
        length
        for load in loads(*bodies)
        for position, length in zip(load.index, source_of(load).shape, strict=True)
        if polynomials.stride(position, var) not in (None, ZERO)
    ]
