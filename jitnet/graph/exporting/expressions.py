"""Translating a scalar expression, from its leaves up."""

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
from jitnet.graph.exporting import ordered, reads, reductions
from jitnet.graph.exporting.builder import Wire
from jitnet.graph.exporting.fields import Field, Writer
from jitnet.graph.exporting.operations import operate


def forward_arguments(expr: Expr) -> Iterable[Expr]:
    """The arguments that the value of `expr` depends on, without those only for its gradient."""
    return expr.args[:1] if isinstance(expr, Apply) and expr.op == "straight_through" else expr.args


def evaluate(writer: Writer, root: Expr) -> Field:
    """The field of `root`. It is remembered, as are those of its parts."""

    def parts(expr: Expr) -> Iterable[Expr]:
        is_open = isinstance(expr, Apply | Poly) and expr not in writer.fields
        return forward_arguments(expr) if is_open else ()

    for expr in walk([root], parts):
        if expr not in writer.fields:
            writer.fields[expr] = writer.bound.get(expr) or _translate(writer, expr)
    return writer.fields[root]


def _translate(writer: Writer, expr: Expr) -> Field:
    graph = writer.graph
    match expr:
        case Const():
            return Field(graph.constant(expr.value, expr.dtype))
        case Var(_, extent):
            steps = graph.node("Range", graph.integers(0), writer.scalar(extent), graph.integers(1))
            return Field(steps, (expr,))
        case Poly():
            return _polynomial(writer, expr)
        case Apply("straight_through", (value, _)):
            return writer.field(value)
        case Apply():
            return _idiom(writer, expr) or _application(writer, expr)
        case Load():
            return reads.read(writer, expr)
        case Reduce():
            return reductions.reduce(writer, expr)
        case FoldResult(fold, position):
            return ordered.fold(writer, fold)[position]
        case Assert(holds, value, message):
            wire, axes = writer.field(value)
            summary, *_ = message.splitlines()  # the rest is a path on the author's machine
            return Field(writer.checked(wire, writer.field(holds).wire, summary), axes)
    raise AssertionError(expr)


def _application(writer: Writer, expr: Apply) -> Field:
    operands, axes = writer.align([writer.field(arg) for arg in expr.args])
    return Field(operate(expr.op, operands, expr.dtype), axes)


def _polynomial(writer: Writer, expr: Poly) -> Field:
    atoms, axes = writer.align([writer.field(atom) for atom in expr.args])
    wires = dict(zip(expr.args, atoms, strict=True))

    def term(monomial: tuple[Expr, ...], factor: int) -> Wire:
        wrapped = (factor + 2**63) % 2**64 - 2**63
        scale = [writer.graph.integers(wrapped)] if factor != 1 or not monomial else []
        return functools.reduce(operator.mul, [*map(wires.__getitem__, monomial), *scale])

    terms = (term(*pair) for pair in reversed(expr.terms))  # the smallest tensors meet first
    return Field(functools.reduce(operator.add, terms), axes)


def _idiom(writer: Writer, expr: Apply) -> Field | None:
    """The usual spelling of a formula, which is one that runtimes fuse with its neighbours."""

    def single(op: str, x: Expr, *numbers: float) -> Field:
        wire, axes = writer.field(x)
        return Field(wire.apply(op, *numbers), axes)

    match expr.op, expr.args:
        case "index_div", (value, Const(value=divisor)) if intervals.nonnegative(value):
            return single("Div", value, divisor)
        case _ if not is_float(expr.dtype):
            return None
        case "maximum", (x, Const(value=0)):
            return single("Relu", x)
        case "minimum", (x, Const(value=high)) if math.isfinite(high):
            return single("Clip", x, -math.inf, high)
        case "mul", (x, y) if x is y:
            return single("Pow", x, 2)
    return None
