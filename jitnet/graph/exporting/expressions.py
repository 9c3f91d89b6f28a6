"""Translating a scalar expression to a `Broadcast` tensor, bottom up."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    Apply,
    Assert,
    Const,
    Expr,
    FoldResult,
    Load,
    Poly,
    Reduce,
    Var,
    walk,
)
from jitnet.compiler.symbolic import intervals
from jitnet.graph.exporting import control, loads, reductions
from jitnet.graph.exporting.builder import OnnxValue
from jitnet.graph.exporting.context import Broadcast, Context
from jitnet.graph.exporting.primitives import apply_primitive


def forward_arguments(expr: Expr) -> Iterable[Expr]:
    """The arguments that the value of `expr` depends on, without those only for its gradient."""
    return expr.args[:1] if isinstance(expr, Apply) and expr.op == "straight_through" else expr.args


def evaluate(ctx: Context, root: Expr) -> Broadcast:
    """Translates `root`, memoizing it and its subexpressions in `ctx`."""

    def parts(expr: Expr) -> Iterable[Expr]:
        is_open = isinstance(expr, Apply | Poly) and expr not in ctx.exprs
        return forward_arguments(expr) if is_open else ()

    for expr in walk([root], parts):
        if expr not in ctx.exprs:
            ctx.exprs[expr] = ctx.bound.get(expr) or _translate(ctx, expr)
    return ctx.exprs[root]


def _translate(ctx: Context, expr: Expr) -> Broadcast:
    graph = ctx.graph
    match expr:
        case Const():
            return Broadcast(graph.constant(expr.value, expr.dtype))
        case Var(_, extent):
            iota = graph.node("Range", graph.integers(0), ctx.scalar(extent), graph.integers(1))
            return Broadcast(iota, (expr,))
        case Poly():
            return _polynomial(ctx, expr)
        case Apply("straight_through", (x, _)):
            return ctx.evaluate(x)
        case Apply():
            return _idiom(ctx, expr) or _application(ctx, expr)
        case Load():
            return loads.translate(ctx, expr)
        case Reduce():
            return reductions.reduce(ctx, expr)
        case FoldResult(fold, position):
            return control.fold(ctx, fold)[position]
        case Assert(holds, x, message):
            value, axes = ctx.evaluate(x)
            summary, *_ = message.splitlines()  # the rest is a path on the author's machine
            return Broadcast(ctx.checked(value, ctx.evaluate(holds).value, summary), axes)
    raise AssertionError(expr)


def _application(ctx: Context, expr: Apply) -> Broadcast:
    operands, axes = ctx.align([ctx.evaluate(arg) for arg in expr.args])
    return Broadcast(apply_primitive(expr.op, operands, expr.dtype), axes)


def _polynomial(ctx: Context, expr: Poly) -> Broadcast:
    atoms, axes = ctx.align([ctx.evaluate(atom) for atom in expr.args])
    values = dict(zip(expr.args, atoms, strict=True))

    def term(monomial: tuple[Expr, ...], coefficient: int) -> OnnxValue:
        wrapped = (coefficient + 2**63) % 2**64 - 2**63
        scale = [ctx.graph.integers(wrapped)] if coefficient != 1 or not monomial else []
        return functools.reduce(operator.mul, [*map(values.__getitem__, monomial), *scale])

    terms = (term(*pair) for pair in reversed(expr.terms))  # the smallest tensors meet first
    return Broadcast(functools.reduce(operator.add, terms), axes)


def _is_up_to_sign(expr: Expr, x: Expr) -> bool:
    return expr is x or (isinstance(expr, Apply) and expr.op == "neg" and expr.args[0] is x)


def _idiom(ctx: Context, expr: Apply) -> Broadcast | None:
    """Matches a formula that has a standard node, which runtimes fuse with its neighbours."""

    def single(op: str, x: Expr, *numbers: float) -> Broadcast:
        value, axes = ctx.evaluate(x)
        return Broadcast(value.apply(op, *numbers), axes)

    match expr.op, expr.args:
        case "index_div", (x, Const(value=divisor)) if intervals.nonnegative(x):
            return single("Div", x, divisor)
        case _ if not is_float(expr.dtype):
            return None
        case "maximum", (x, Const(value=0)):
            return single("Relu", x)
        case "minimum", (x, Const(value=high)) if math.isfinite(high):
            return single("Clip", x, -math.inf, high)
        case "mul", (x, y) if x is y:
            return single("Pow", x, 2)
        case "where", (Apply("lt", (Const(value=0), x)), chosen, _) if _is_up_to_sign(chosen, x):
            (holds, *sides), axes = ctx.align([ctx.evaluate(arg) for arg in expr.args])
            return Broadcast(holds.where(*sides), axes)
    return None
