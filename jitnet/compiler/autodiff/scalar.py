"""The VJP of one scalar expression: the chain rule, with the partials in `PRIMITIVES`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jitnet.compiler.ir.dtypes import BOOL, FLOAT64, is_float
from jitnet.compiler.ir.expr import (
    Apply,
    Assert,
    Const,
    Expr,
    Load,
    Reduce,
    Source,
    const,
    loads,
    walk,
)
from jitnet.compiler.ir.primitives import PRIMITIVES
from jitnet.compiler.normalize.builder import masked, widened
from jitnet.compiler.symbolic import build


def _operator(op: str, mirrored: bool = False) -> Callable[[Formula, Any], Formula]:
    return lambda self, other: self.apply(op, *((other, self) if mirrored else (self, other)))


@dataclass(frozen=True, eq=False)
class Formula:
    """An expression with operators, for writing derivatives. Primitives are methods: `x.cos()`."""

    expr: Expr
    is_constant: bool = False
    """Whether it is one number that needs no gradient, be it compiled in or passed at run time."""

    def number(self, value: float) -> Formula:
        """A constant of this formula's type."""
        return Formula(build.cast(const(value, FLOAT64), self.expr.dtype))

    def apply(self, op: str, *args: Any) -> Formula:
        """`op` of `args`, among which a number takes the type of the last formula."""
        typed = [arg for arg in args if isinstance(arg, Formula)][-1]
        formulas = (arg if isinstance(arg, Formula) else typed.number(arg) for arg in args)
        return Formula(build.apply(op, *(formula.expr for formula in formulas)))

    def __getattr__(self, op: str) -> Callable[..., Formula]:
        return functools.partial(self.apply, op, self)

    def __neg__(self) -> Formula:
        return self.apply("neg", self)

    def __invert__(self) -> Formula:
        return self.apply("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__ = _operator("and")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)


def expr_vjp(
    root: Expr, cotangent: Expr, active: Container[Source], primals: Mapping[Expr, Expr]
) -> Iterator[tuple[Expr, Expr]]:
    """Yield the cotangent of each active load and outermost reduction, given that of `root`.

    `primals` maps subexpressions to loads of their saved values, which need no recomputing.
    """
    order, live = list(walk([root], float_parts)), set[Expr]()
    for expr in order:
        read = loads(expr.body) if isinstance(expr, Reduce) else [expr]
        is_active = any(isinstance(x, Load) and x.source in active for x in read)
        if is_active or not live.isdisjoint(float_parts(expr)):
            live.add(expr)
    found = {root: cotangent} if root in live else {}
    for expr in reversed(order):
        if isinstance(expr, Load | Reduce) and expr in found:
            yield expr, found[expr]
        elif expr in found:
            for arg, part in primitive_vjp(expr, found[expr], primals.get(expr, expr), live):
                found[arg] = build.apply("add", found[arg], part) if arg in found else part


def float_parts(expr: Expr) -> list[Expr]:
    """The operands of a primitive that a derivative may pass through."""
    if not isinstance(expr, Apply | Assert):
        return []
    return [arg for arg in expr.args if is_float(arg.dtype) and arg.reads]


def primitive_vjp(expr: Expr, dy: Expr, y: Expr, live: set[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """Yield each `live` operand of `expr`, whose value is `y`, with `dy` times its partial."""
    match expr:
        case Assert(holds, value, message):
            yield value, build.asserted(holds, dy, message)
        case Apply("cast", (value,)):
            yield value, build.cast(dy, widened(value).dtype)
        case Apply("mul_no_nan", (left, right)):
            parts = _mul_no_nan_vjp(Formula(dy), Formula(left), Formula(right))
            yield from (pair for pair in zip(expr.args, parts, strict=True) if pair[0] in live)
        case Apply(op, args) if derivative := PRIMITIVES[op].derivative:
            operands = [Formula(widened(x), x not in live and _is_number(x)) for x in args]
            for arg, partial in zip(args, derivative(Formula(widened(y)), *operands), strict=False):
                if arg in live and partial is not None:
                    yield arg, scaled(dy, partial)


def _mul_no_nan_vjp(cotangent: Formula, left: Formula, right: Formula) -> tuple[Expr, Expr]:
    """The VJP of a multiplication, but zero where a zero operand masks a NaN or an infinity."""
    is_zero = left.eq(0)
    unmasked = (is_zero & ~(right.abs() < math.inf)).where(0, right)
    # Both choices are the same product, so the selection loses no higher derivative.
    either = is_zero.where(left.mul_no_nan(cotangent), cotangent.mul_no_nan(left))
    return cotangent.mul_no_nan(unmasked).expr, either.expr


def _is_number(expr: Expr) -> bool:
    return not expr.free and not any(load.index for load in loads(expr))


def scaled(cotangent: Expr, partial: Formula | float) -> Expr:
    """`cotangent * partial`, but zero wherever the cotangent is, so untaken branches leak no NaN.

    This is `mul_no_nan` and not a `where`, whose derivative at a zero cotangent would be zero.
    """
    if isinstance(partial, Formula) and partial.expr.dtype == BOOL:
        return masked(partial.expr, cotangent)
    value = partial.expr if isinstance(partial, Formula) else const(partial, FLOAT64)
    if isinstance(value, Const) and math.isfinite(value.value):
        return (Formula(cotangent) * partial).expr
    return Formula(cotangent).mul_no_nan(partial).expr


def scaled_expanded(cotangent: Expr, partial: Expr) -> Expr:
    """`scaled` with `mul_no_nan` expanded, for the passes that follow canonicalization."""
    match product := scaled(cotangent, Formula(partial)):
        case Apply("mul_no_nan", factors):
            return build.EXPANSIONS["mul_no_nan"](*factors)
    return product
