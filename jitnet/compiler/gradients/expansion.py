"""Rewriting an element's inner loops as nodes: reductions over rectangles, and scans for folds."""

from __future__ import annotations

from jitnet.compiler import build, index, polynomials, ranges
from jitnet.compiler.dtypes import BOOL, is_float
from jitnet.compiler.gradients.making import Maker
from jitnet.compiler.ir import (
    TRUE,
    ZERO,
    Expr,
    Fold,
    Pick,
    Reduce,
    Var,
    const,
    loads,
    variables,
    walk,
)
from jitnet.compiler.nodes import Compute, Part, Scan, source_of
from jitnet.compiler.polynomials import sub
from jitnet.compiler.rewriting import rewrite, substitute_where
from jitnet.compiler.scalars import identity
from jitnet.errors import GradientError


def inner_loops(root: Expr) -> list[Reduce | Pick]:
    """The outermost loops under `root` that can carry a gradient."""

    def parts(expr: Expr) -> tuple[Expr, ...]:
        return () if isinstance(expr, Reduce | Pick) or not expr.reads else expr.args

    return [e for e in walk([root], parts) if isinstance(e, Reduce | Pick) and is_float(e.dtype)]


def is_elementary(node: Compute) -> bool:
    """Whether `node` has no loop, or is one rectangular reduction and nothing else."""
    body = node.body
    if isinstance(body, Reduce):
        return all(var.extent.is_size for var in body.over) and not inner_loops(body.body)
    return not inner_loops(body)


def expanded(node: Compute, make: Maker) -> Compute:
    """A twin of `node` with its outermost loops as nodes. Simplification finds them equal again."""
    body = node.body
    if isinstance(body, Reduce):
        body = _rectangular(body)
        inner = _lifted(body.body, (*node.axes, *body.over), make)
        return make.over(node.axes, build.reduce(body.op, body.over, inner))
    return make.over(node.axes, _lifted(body, node.axes, make))


def _lifted(root: Expr, domain: tuple[Expr, ...], make: Maker) -> Expr:
    done: dict[Expr, Expr] = {}
    scans: dict[Fold, Scan] = {}
    for loop in inner_loops(root):
        axes = [var for var in variables(loop) if var in domain]
        if isinstance(loop, Reduce):
            done[loop] = make.stored(axes, loop)
        elif ranges.interval(loop.fold.counter.extent)[1] <= 0:
            done[loop] = _lifted(loop.fold.initial[loop.position], domain, make)
        else:
            scan = scans[loop.fold] = scans.get(loop.fold) or _as_scan(loop.fold, axes, make)
            part = Part(scan.shape, loop.dtype, scan, loop.position, scope=make.scope)
            runs = index.at_least(scan.shape[-1], 1)
            last = build.load(part, (*axes, sub(scan.shape[-1], 1)), runs)
            start = _lifted(loop.fold.initial[loop.position], domain, make)
            done[loop] = build.apply("where", runs, last, start)
    return rewrite([root], enter=lambda expr: expr.reads, done=done)[0]


def _as_scan(fold: Fold, axes: list[Var], make: Maker) -> Scan:
    counter, within = _bounded(fold.counter, list(fold.following))
    following = tuple(
        build.apply("where", within, substitute_where(step, {fold.counter: counter}, within), state)
        for step, state in zip(fold.following, fold.states, strict=True)
    )
    shape = tuple(map(build.extent, (*axes, counter)))
    parts = (*axes, counter), len(axes), fold.states, fold.initial, following
    return Scan(shape, BOOL, *parts, origin=make.origin, scope=make.scope)


def _rectangular(total: Reduce) -> Reduce:
    """`total` over ranges of fixed length, with nothing counted beyond the true ones."""
    over, body = [], total.body
    for var in reversed(total.over):
        wider, within = _bounded(var, [body])
        nothing = const(identity(total.op, total.dtype), total.dtype)
        body = build.apply("where", within, substitute_where(body, {var: wider}, within), nothing)
        over.append(wider)
    return Reduce(total.op, tuple(var for var in reversed(over) if isinstance(var, Var)), body)


def _bounded(var: Var, bodies: list[Expr]) -> tuple[Expr, Expr]:
    """A variable whose range is a size and covers that of `var`, and where the two agree."""
    if var.extent.is_size:
        return var, TRUE
    most = ranges.extreme(var.extent, upper=True)
    if most is None or var.extent.reads:  # a range that data sets cannot outrun what it indexes
        axes = (
            pair for x in loads(*bodies) for pair in zip(x.index, source_of(x).shape, strict=True)
        )
        lengths = (n for i, n in axes if polynomials.stride(i, var) not in (None, ZERO))
        most = next(lengths, most)
    if most is None:
        raise GradientError("no bound can be found for a range whose length depends on data")
    wider = index.variable(index.maximum(most, ZERO))
    return wider, index.at_least(var.extent, polynomials.add(wider, 1))
