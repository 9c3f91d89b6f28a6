"""Reductions as Reduce nodes, and sums of products as MatMul, which never stores the products."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.ir.dtypes import BOOL, INT32, is_float
from jitnet.compiler.ir.expr import ZERO, Apply, Expr, Reduce, Symbol, Var, const, serials
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build, intervals
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where
from jitnet.graph.exporting.builder import Inexpressible, Wire, signed_carrier
from jitnet.graph.exporting.fields import Axes, Field, Writer, extents, oldest_first

_NODES = {"add": "ReduceSum", "mul": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_SHORT = 256  # a proven bound up to this is used as it is; any other is measured


def reduce(writer: Writer, expr: Reduce) -> Field:
    """The result of a reduction, for each value of the indices around it."""
    if ragged := [var for var in expr.over if is_ragged(writer, var)]:
        return writer.field(_squared_off(writer, expr, ragged[0]))
    if expr.dtype == BOOL:  # the extremes of no integers are far from zero and one
        counted = writer.field(Reduce(expr.op, expr.over, build.cast(expr.body, INT32)))
        return Field(counted.wire >= 1, counted.axes)
    if expr.dtype == "uint64" and expr.op in ("maximum", "minimum"):
        raise Inexpressible(f"onnxruntime cannot take the {expr.op} of uint64")
    factors = _factors(writer, expr.body) if expr.op == "add" else [expr.body]
    fields = [writer.field(factor) for factor in factors]
    if unread := tuple(var for var in expr.over if all(var not in f.axes for f in fields)):
        axes = fields[0].axes + unread
        fields[0] = Field(writer.spread(fields[0], axes), axes)
    total, *others = (Field(f.wire.cast(signed_carrier(expr.dtype)), f.axes) for f in fields)
    while others:
        factor = others.pop(0)
        later = {axis for field in others for axis in field.axes}
        total = _contract(writer, total, factor, [var for var in expr.over if var not in later])
    if left := [place for place, axis in enumerate(total.axes) if axis in expr.over]:
        combined = writer.graph.node(_NODES[expr.op], total.wire, writer.graph.integers(left))
        if expr.op in ("maximum", "minimum") and is_float(expr.dtype):  # a runtime may skip NaN
            combined -= writer.graph.node(
                "ReduceSum", total.wire.nans(), writer.graph.integers(left)
            )
        total = Field(combined, tuple(ZERO if axis in expr.over else axis for axis in total.axes))
    return Field(total.wire.cast(expr.dtype), total.axes)


def _factors(writer: Writer, body: Expr) -> list[Expr]:
    """`body` as a product, split wherever the product is larger than each of its parts."""
    if isinstance(body, Apply) and body.op == "mul":
        parts = [part for arg in body.args for part in _factors(writer, arg)]
        if all(writer.axes_of(part) != writer.axes_of(body) for part in parts):
            return parts
    return [body]


def _contract(writer: Writer, a: Field, b: Field, over: Sequence[Var]) -> Field:
    """The product of two fields, summed over those of `over` that both have."""
    shared = tuple(axis for axis in oldest_first(a.axes) if axis in b.axes)
    depth = tuple(axis for axis in shared if axis in over)
    batch = tuple(axis for axis in shared if axis not in over)
    rows = tuple(axis for axis in oldest_first(a.axes) if axis not in shared)
    columns = tuple(axis for axis in oldest_first(b.axes) if axis not in shared)

    def matrices(x: Field, down: Axes, across: Axes) -> Wire:
        wire = writer.spread(x, batch + down + across)
        shape = *extents(batch), product(extents(down)), product(extents(across))
        return wire if len(down) == len(across) == 1 else writer.reshape(wire, shape)

    y = writer.graph.node("MatMul", matrices(a, rows, depth), matrices(b, depth, columns))
    axes = batch + rows + columns
    return Field(y if len(rows) == len(columns) == 1 else writer.reshape(y, extents(axes)), axes)


def _squared_off(writer: Writer, expr: Reduce, var: Var) -> Expr:
    """`expr` with `var` running to the greatest of its bounds, and the extra terms masked."""
    place, step = expr.over.index(var), longest(writer, var)
    inner = build.reduce(expr.op, expr.over[place + 1 :], expr.body)
    nothing = const(identity(expr.op, expr.dtype), expr.dtype)
    return build.reduce(expr.op, (*expr.over[:place], step), within(var, step, inner, nothing))


def is_ragged(writer: Writer, var: Var) -> bool:
    """Whether the bound of `var` depends on data or on other indices."""
    return var.extent.reads or bool(writer.axes_of(var.extent))


def longest(writer: Writer, var: Var) -> Var:
    """An index that runs as far as a ragged `var` ever does."""
    _, most = intervals.interval(var.extent)
    if most <= _SHORT and not var.extent.reads:
        return Var(next(serials), const(max(most, 0)))
    greatest = build.reduce("maximum", writer.axes_of(var.extent), var.extent)
    bound = Symbol(next(serials), 0)  # opaque, so that masking the body leaves its reads alone
    writer.fields[bound] = writer.field(build.apply("maximum", greatest, ZERO))
    return Var(next(serials), bound)


def within(var: Var, step: Var, expr: Expr, other: Expr) -> Expr:
    """`expr` at `step` while that is in the range of `var`, and `other` after it."""
    inside = build.apply("lt", step, var.extent)
    [moved] = substitute([expr], {var: step})
    return build.apply("where", inside, substitute_where(moved, {}, inside), other)
