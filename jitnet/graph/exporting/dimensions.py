"""Dynamic sizes in an exported file: reading them from the inputs, checking and naming them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from jitnet.compiler.ir import printer
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Apply, Const, Expr, Poly, Symbol
from jitnet.compiler.ir.graph import Node
from jitnet.graph.exporting.builder import OnnxValue
from jitnet.graph.exporting.context import Broadcast, Context
from jitnet.graph.exporting.interface import InputAxis
from jitnet.graph.exporting.net_tracer import NetTracer

Check: TypeAlias = tuple[OnnxValue, str]
"""A run-time condition on the sizes, and its text for the error message."""

_INFIX = {"index_div": "//", "index_mod": "%", "and": "and", "or": "or"}


def read_sizes(
    ctx: Context, tracer: NetTracer, inputs: Mapping[str, Node], guards: Iterable[Expr]
) -> list[Check]:
    """Binds each symbol to its first axis. Returns checks of the other axes and of `guards`."""

    def measured(axis: InputAxis) -> OnnxValue:
        span = {"start": axis.number, "end": axis.number + 1}
        x = ctx.value(inputs[axis.input])
        return ctx.squeeze(ctx.graph.node("Shape", x, dtype=INT64, **span), [0])

    others = {}
    for axis, size in tracer.sizes.items():
        if isinstance(size, Symbol) and size not in ctx.exprs:
            ctx.exprs[size] = Broadcast(measured(axis))
        elif not isinstance(size, Const):
            others[axis] = size
    checks = [
        (measured(axis).equals(ctx.scalar(size)), f"{axis} == {_format(size, tracer)}")
        for axis, size in others.items()
    ]
    return checks + [(ctx.evaluate(guard).value, _format(guard, tracer)) for guard in guards]


def if_sizes_fit(ctx: Context, results: list[OnnxValue], checks: list[Check]) -> list[OnnxValue]:
    """Makes `results` depend on `checks`, so that a run fails unless all of them hold."""
    if not checks:
        return results
    each = (ctx.checked(holds, holds, f"this file needs {text}") for holds, text in checks)
    fitting = functools.reduce(OnnxValue.__and__, each)
    return [ctx.checked(result, fitting, "the sizes fit") for result in results]


def declared_shape(node: Node, tracer: NetTracer) -> list[int | str]:
    """The shape of an input or an output, with a formula for each dynamic axis."""
    return [n.value if isinstance(n, Const) else _format(n, tracer) for n in node.shape]


def _format(size: Expr, tracer: NetTracer) -> str:
    """Formats a size, or a condition on sizes, with the names of the dynamic axes."""

    def part(expr: Expr) -> str:
        text = _format(expr, tracer)
        return text if isinstance(expr, Const | Symbol) else f"({text})"

    match size:
        case Symbol(number):
            return tracer.names[number]
        case Poly(terms):
            return printer.polynomial(terms, part)
        case Apply("nonnegative", (gap,)):
            return f"{_format(gap, tracer)} >= 0"
        case Apply(op, (left, right)) if op in _INFIX:
            return f"{part(left)} {_INFIX[op]} {part(right)}"
        case Apply(op, args):
            return f"{op}({', '.join(_format(arg, tracer) for arg in args)})"
    return printer.show(size)
