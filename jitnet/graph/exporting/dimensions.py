"""The dynamic sizes of a file: read from its inputs, checked as it runs, and spelled out."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from jitnet.compiler.ir import printer
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Apply, Const, Expr, Poly, Symbol
from jitnet.compiler.ir.graph import Node
from jitnet.graph.exporting.builder import Wire
from jitnet.graph.exporting.fields import Field, Writer
from jitnet.graph.exporting.interface import Axis
from jitnet.graph.exporting.recording import Subject

Check: TypeAlias = tuple[Wire, str]
"""A condition on the sizes, and how it reads in a message."""

_INFIX = {"index_div": "//", "index_mod": "%", "and": "and", "or": "or"}


def read_sizes(
    writer: Writer, subject: Subject, inputs: Mapping[str, Node], guards: Iterable[Expr]
) -> list[Check]:
    """Reads each symbol from its first axis. The other axes and `guards` are left to check."""

    def measured(axis: Axis) -> Wire:
        span = {"start": axis.number, "end": axis.number + 1}
        x = writer.wire(inputs[axis.input])
        return writer.squeeze(writer.graph.node("Shape", x, dtype=INT64, **span), [0])

    others = {}
    for axis, size in subject.sizes.items():
        if isinstance(size, Symbol) and size not in writer.fields:
            writer.fields[size] = Field(measured(axis))
        elif not isinstance(size, Const):
            others[axis] = size
    checks = [
        (measured(axis).equals(writer.scalar(size)), f"{axis} == {_spelled(size, subject)}")
        for axis, size in others.items()
    ]
    return checks + [(writer.field(guard).wire, _spelled(guard, subject)) for guard in guards]


def if_sizes_fit(writer: Writer, results: list[Wire], checks: Sequence[Check]) -> list[Wire]:
    """`results`, in a graph whose run fails unless all `checks` hold."""
    if not checks:
        return results
    each = (writer.checked(holds, holds, f"this file needs {text}") for holds, text in checks)
    fitting = functools.reduce(Wire.__and__, each)
    return [writer.checked(result, fitting, "the sizes fit") for result in results]


def declared_shape(node: Node, subject: Subject) -> list[int | str]:
    """The shape of an input or an output, with a formula for each dynamic axis."""
    return [n.value if isinstance(n, Const) else _spelled(n, subject) for n in node.shape]


def _spelled(size: Expr, subject: Subject) -> str:
    """A size, or a condition on sizes, in the names of the dynamic axes."""

    def part(expr: Expr) -> str:
        text = _spelled(expr, subject)
        return text if isinstance(expr, Const | Symbol) else f"({text})"

    match size:
        case Symbol(number):
            return subject.names[number]
        case Poly(terms):
            return printer.polynomial(terms, part)
        case Apply("nonnegative", (gap,)):
            return f"{_spelled(gap, subject)} >= 0"
        case Apply(op, (left, right)) if op in _INFIX:
            return f"{part(left)} {_INFIX[op]} {part(right)}"
        case Apply(op, args):
            return f"{op}({', '.join(_spelled(arg, subject) for arg in args)})"
    return printer.show(size)
