"""Translating reductions to Reduce nodes, and contractions to MatMul, which needs no temporary."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.ir.dtypes import BOOL, INT32, is_float
from jitnet.compiler.ir.expr import ZERO, Apply, Expr, Reduce, Symbol, Var, const, serials
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build, intervals
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where
from jitnet.graph.exporting.builder import Inexpressible, OnnxValue, signed_type
from jitnet.graph.exporting.context import Axes, Broadcast, Context, extents, oldest_first

_NODES = {"add": "ReduceSum", "mul": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_SHORT = 256  # a proven bound up to this is used as it is; any other is measured


def reduce(ctx: Context, expr: Reduce) -> Broadcast:
    """Translates a reduction, for each value of the enclosing index variables."""
    if ragged := [var for var in expr.over if is_ragged(ctx, var)]:
        return ctx.evaluate(_padded(ctx, expr, ragged[0]))
    if expr.dtype == BOOL:  # the extremes of no integers are far from zero and one
        counted = ctx.evaluate(Reduce(expr.op, expr.over, build.cast(expr.body, INT32)))
        return Broadcast(counted.value >= 1, counted.axes)
    if expr.dtype == "uint64" and expr.op in ("maximum", "minimum"):
        raise Inexpressible(f"onnxruntime cannot take the {expr.op} of uint64")
    operands = _operands(ctx, expr.body) if expr.op == "add" else [expr.body]
    tensors = [ctx.evaluate(operand) for operand in operands]
    if unread := tuple(var for var in expr.over if all(var not in f.axes for f in tensors)):
        axes = tensors[0].axes + unread
        tensors[0] = Broadcast(ctx.expand(tensors[0], axes), axes)
    result, *others = (Broadcast(f.value.cast(signed_type(expr.dtype)), f.axes) for f in tensors)
    while others:
        operand = others.pop(0)
        later = {axis for other in others for axis in other.axes}
        result = _contract(ctx, result, operand, [var for var in expr.over if var not in later])
    if rest := [position for position, axis in enumerate(result.axes) if axis in expr.over]:
        y = ctx.graph.node(_NODES[expr.op], result.value, ctx.graph.integers(rest))
        if expr.op in ("maximum", "minimum") and is_float(expr.dtype):  # a runtime may skip NaN
            y -= ctx.graph.node("ReduceSum", result.value.nans(), ctx.graph.integers(rest))
        result = Broadcast(y, tuple(ZERO if axis in expr.over else axis for axis in result.axes))
    return Broadcast(result.value.cast(expr.dtype), result.axes)


def _operands(ctx: Context, body: Expr) -> list[Expr]:
    """Splits a multiplication into contraction operands, if it has more axes than each of them."""
    if isinstance(body, Apply) and body.op == "mul":
        parts = [part for arg in body.args for part in _operands(ctx, arg)]
        if all(ctx.axes_of(part) != ctx.axes_of(body) for part in parts):
            return parts
    return [body]


def _contract(ctx: Context, a: Broadcast, b: Broadcast, over: Sequence[Var]) -> Broadcast:
    """Contracts `a` and `b` over the axes of `over` that both have, as a batched MatMul."""
    shared = tuple(axis for axis in oldest_first(a.axes) if axis in b.axes)
    k = tuple(axis for axis in shared if axis in over)
    batch = tuple(axis for axis in shared if axis not in over)
    m = tuple(axis for axis in oldest_first(a.axes) if axis not in shared)
    n = tuple(axis for axis in oldest_first(b.axes) if axis not in shared)

    def matrices(x: Broadcast, rows: Axes, columns: Axes) -> OnnxValue:
        value = ctx.expand(x, batch + rows + columns)
        shape = *extents(batch), product(extents(rows)), product(extents(columns))
        return value if len(rows) == len(columns) == 1 else ctx.reshape(value, shape)

    y = ctx.graph.node("MatMul", matrices(a, m, k), matrices(b, k, n))
    axes = batch + m + n
    return Broadcast(y if len(m) == len(n) == 1 else ctx.reshape(y, extents(axes)), axes)


def _padded(ctx: Context, expr: Reduce, var: Var) -> Expr:
    """Pads the ragged `var` of `expr` to its greatest extent, and masks the extra terms."""
    position, step = expr.over.index(var), padded_var(ctx, var)
    inner = build.reduce(expr.op, expr.over[position + 1 :], expr.body)
    neutral = const(identity(expr.op, expr.dtype), expr.dtype)
    return build.reduce(expr.op, (*expr.over[:position], step), masked(var, step, inner, neutral))


def is_ragged(ctx: Context, var: Var) -> bool:
    """Whether the extent of `var` depends on data or on other index variables."""
    return var.extent.reads or bool(ctx.axes_of(var.extent))


def padded_var(ctx: Context, var: Var) -> Var:
    """A new index variable, whose extent is the greatest that the ragged `var` can have."""
    _, most = intervals.interval(var.extent)
    if most <= _SHORT and not var.extent.reads:
        return Var(next(serials), const(max(most, 0)))
    greatest = build.reduce("maximum", ctx.axes_of(var.extent), var.extent)
    bound = Symbol(next(serials), 0)  # opaque, so that masking the body leaves its reads alone
    ctx.exprs[bound] = ctx.evaluate(build.apply("maximum", greatest, ZERO))
    return Var(next(serials), bound)


def masked(var: Var, step: Var, expr: Expr, other: Expr) -> Expr:
    """`expr` with `step` for `var` while that is in the range of `var`, and `other` beyond."""
    inside = build.apply("lt", step, var.extent)
    [moved] = substitute([expr], {var: step})
    return build.apply("where", inside, substitute_where(moved, {}, inside), other)
