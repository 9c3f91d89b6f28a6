"""The chain rule within one element's formula, by the derivatives in the table of scalars."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jitnet.compiler.autodiff.builder import masked, widened
from jitnet.compiler.ir.dtypes import BOOL, FLOAT64, is_float
from jitnet.compiler.ir.expr import Apply, Assert, Const, Expr, Load, const, loads, walk
from jitnet.compiler.ir.primitives import PRIMITIVES
from jitnet.compiler.symbolic import build


def _operator(op: str, mirrored: bool = False) -> Callable[[Formula, Any], Formula]:
    return lambda self, other: self.of(op, *((other, self) if mirrored else (self, other)))


@dataclass(frozen=True, eq=False)
class Formula:
    """An expression as the table's derivatives see it. Any operation is a method: `x.cos()`."""

    expr: Expr
    is_constant: bool = False
    """Whether it is one number that needs no gradient, be it compiled in or passed at run time."""

    def number(self, value: float) -> Formula:
        """A constant of this formula's type."""
        return Formula(build.cast(const(value, FLOAT64), self.expr.dtype))

    def of(self, op: str, *args: Any) -> Formula:
        """`op` of `args`, among which a number takes the type of the last formula."""
        typed = [arg for arg in args if isinstance(arg, Formula)][-1]
        formulas = (arg if isinstance(arg, Formula) else typed.number(arg) for arg in args)
        return Formula(build.apply(op, *(formula.expr for formula in formulas)))

    def __getattr__(self, op: str) -> Callable[..., Formula]:
        return functools.partial(self.of, op, self)

    def __neg__(self) -> Formula:
        return self.of("neg", self)

    def __invert__(self) -> Formula:
        return self.of("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__ = _operator("and")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)


def adjoints(
    root: Expr, seed: Expr, wanted: Callable[[Load], bool], stored: Mapping[Expr, Expr]
) -> Iterator[tuple[Load, Expr]]:
    """What `seed`, the gradient of `root`, gives each wanted load. `root` has no inner loops.

    `stored` offers a load for those parts whose value need not be worked out again.
    """
    order, live = list(walk([root], _float_parts)), set[Expr]()
    for expr in order:
        is_wanted = isinstance(expr, Load) and wanted(expr)
        if is_wanted or not live.isdisjoint(_float_parts(expr)):
            live.add(expr)
    found = {root: seed} if root in live else {}
    for expr in reversed(order):
        if isinstance(expr, Load) and expr in found:
            yield expr, found[expr]
        elif expr in found:
            for arg, share in _shares(expr, found[expr], stored.get(expr, expr), live):
                found[arg] = build.apply("add", found[arg], share) if arg in found else share


def _float_parts(expr: Expr) -> list[Expr]:
    if not isinstance(expr, Apply | Assert):
        return []
    return [arg for arg in expr.args if is_float(arg.dtype) and arg.reads]


def _shares(expr: Expr, seed: Expr, result: Expr, live: set[Expr]) -> Iterator[tuple[Expr, Expr]]:
    match expr:
        case Assert(holds, value, message):
            yield value, build.asserted(holds, seed, message)
        case Apply("cast", (value,)):
            yield value, build.cast(seed, widened(value).dtype)
        case Apply("mul_no_nan", (left, right)):
            shares = _masked_product_shares(Formula(seed), Formula(left), Formula(right))
            yield from (pair for pair in zip(expr.args, shares, strict=True) if pair[0] in live)
        case Apply(op, args) if derivative := PRIMITIVES[op].derivative:
            operands = [Formula(widened(x), x not in live and _is_number(x)) for x in args]
            slopes = derivative(Formula(widened(result)), *operands)
            for arg, slope in zip(args, slopes, strict=False):
                if arg in live and slope is not None:
                    yield arg, scaled(seed, slope)


def _masked_product_shares(seed: Formula, left: Formula, right: Formula) -> tuple[Expr, Expr]:
    """The VJP of `mul_no_nan`: that of a product, with nothing where a zero masks a NaN or inf."""
    is_zero = left.eq(0)
    unmasked = (is_zero & ~(right.abs() < math.inf)).where(0, right)
    # Both choices are the same product, so the selection loses no higher derivative.
    either = is_zero.where(left.mul_no_nan(seed), seed.mul_no_nan(left))
    return seed.mul_no_nan(unmasked).expr, either.expr


def _is_number(expr: Expr) -> bool:
    return not expr.free and not any(load.index for load in loads(expr))


def scaled(seed: Expr, slope: Formula | float) -> Expr:
    """`seed * slope`, which is zero wherever the seed is, so that an unused NaN stays unused.

    This is `mul_no_nan` and not a `where`, whose derivative by a zero seed would be zero.
    """
    if isinstance(slope, Formula) and slope.expr.dtype == BOOL:
        return masked(slope.expr, seed)
    factor = slope.expr if isinstance(slope, Formula) else const(slope, FLOAT64)
    if isinstance(factor, Const) and math.isfinite(factor.value):
        return (Formula(seed) * slope).expr
    return Formula(seed).mul_no_nan(slope).expr


def scaled_expanded(seed: Expr, slope: Expr) -> Expr:
    """`scaled`, for the passes that come after simplification."""
    match product := scaled(seed, Formula(slope)):
        case Apply("mul_no_nan", factors):
            return build.EXPANSIONS["mul_no_nan"](*factors)
    return product
