"""The index simplifier: floor division, modulo, comparisons, and flat offsets.

A reshape, transpose, slice or pad is only an index map, and fusion composes such maps, so whatever
cancels here costs nothing at run time: `(i * 8 + j) // 8` is `i` if `0 <= j < 8`. Every divisor
must be a positive size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from jitnet.compiler.ir.dtypes import BOOL, INT64
from jitnet.compiler.ir.expr import FALSE, ONE, TRUE, ZERO, Apply, Const, Expr, Var, serials
from jitnet.compiler.symbolic import polynomials
from jitnet.compiler.symbolic.intervals import interval, nonnegative
from jitnet.compiler.symbolic.polynomials import add, atoms, divide, mul, product, sub, terms


def variable(extent: Expr) -> Expr:
    """A new induction variable over `range(extent)`, or the constant zero if `extent` is one."""
    return ZERO if extent is ONE else Var(next(serials), extent)


def floordiv(value: Expr, divisor: Expr) -> Expr:
    return _divmod(value, divisor)[0]


def mod(value: Expr, divisor: Expr) -> Expr:
    return _divmod(value, divisor)[1]


def _divmod(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    if divisor is ONE or divisor is ZERO:  # zero divides only the indices of an empty tensor
        return value, ZERO
    if value.reads and math.isinf(interval(value)[0]):  # a sum that may wrap cannot be split
        return _plain_divmod(value, divisor)
    exact, rest = divide(value, divisor)
    if isinstance(divisor, Const):
        times = terms(rest).get((), 0) // divisor.value
        low, high = interval(rest)
        if low // divisor.value == high // divisor.value:
            times = int(low // divisor.value)
        exact, rest = add(exact, times), sub(rest, times * divisor.value)
    if _within(rest, divisor):
        return exact, rest
    for factor in _common_factors(rest, divisor):
        coarse, fine = divide(rest, factor)
        if _within(fine, factor):
            div, rem = _divmod(coarse, divide(divisor, factor)[0])
            return add(exact, div), add(mul(rem, factor), fine)
    div, rem = _nested_divmod(rest, divisor)
    return add(exact, div), rem


def _plain_divmod(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    return Apply("index_div", (value, divisor), INT64), Apply("index_mod", (value, divisor), INT64)


def _nested_divmod(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Rewrite `x // a // b` as `x // (a * b)`, and `x % (a * b) // a` as `x // a % b`."""
    div, rem = _plain_divmod(value, divisor)
    offset = terms(value).get((), 0)
    match sub(value, offset):
        case Apply("index_div", (inner, first)):
            div = floordiv(add(inner, mul(first, offset)), mul(first, divisor))
        case Apply("index_mod", (inner, period)) if not offset:
            times, left = divide(period, divisor)
            if left is ZERO:
                div, rem = _divmod(inner, divisor)
                div = mod(div, times)
    return div, rem


def _within(value: Expr, size: Expr) -> bool:
    return nonnegative(value) and nonnegative(sub(size, add(value, 1)))


def _common_factors(value: Expr, divisor: Expr) -> Iterator[Expr]:
    """Proper factors of `divisor` that also divide the stride of some atom of `value`."""
    content = math.gcd(*terms(divisor).values())
    for monomial, factor in terms(value).items():
        if not monomial:
            continue
        common = add(math.gcd(factor, content))
        for atom in monomial:
            if atom.is_size and nonnegative(sub(atom, 1)):
                larger = mul(common, atom)
                common = larger if divide(divisor, larger)[1] is ZERO else common
        if common is not ONE and common is not divisor:
            yield common


def recombine(value: Expr) -> Expr:
    """Rewrite each `x // d * d + x % d` in `value` as `x`."""
    if _divisions(value) < 2:
        return value
    for atom in atoms(value):
        match atom, polynomials.linear(value, atom):
            case Apply("index_mod", (inner, divisor)), (slope, rest):
                expanded = add(rest, mul(slope, sub(inner, mul(divisor, floordiv(inner, divisor)))))
                if _divisions(expanded) < _divisions(value):
                    return recombine(expanded)
    return value


def _divisions(value: Expr) -> int:
    return sum(isinstance(atom, Apply) for atom in atoms(value))


def minimum(left: Expr, right: Expr) -> Expr:
    return _min_or_max(left, right, "minimum", 0)


def maximum(left: Expr, right: Expr) -> Expr:
    return _min_or_max(left, right, "maximum", 1)


def _min_or_max(left: Expr, right: Expr, op: str, position: int) -> Expr:
    for pair in ((left, right), (right, left)):
        if nonnegative(sub(pair[1], pair[0])):
            return pair[position]
    return Apply(op, tuple(sorted((left, right), key=lambda expr: expr.order)), INT64)


def at_least(left: Expr, right: Expr | int) -> Expr:
    """The condition `left >= right`, in the normal form `nonnegative(left - right)`."""
    gap = sub(left, right)
    if nonnegative(gap):
        return TRUE
    if nonnegative(sub(-1, gap)):
        return FALSE
    if not gap.reads:
        parts = terms(gap)
        common = math.gcd(*(k for monomial, k in parts.items() if monomial))
        gap = polynomials.from_terms({monomial: k // common for monomial, k in parts.items()})
    return Apply("nonnegative", (gap,), BOOL)


def strides(shape: Sequence[Expr], order: Sequence[int] | None = None) -> tuple[Expr, ...]:
    """The strides of a dense array whose axes lie in `order`, outermost first."""
    order = range(len(shape)) if order is None else order
    steps: dict[int, Expr] = {}
    step: Expr = ONE
    for axis in reversed(order):
        steps[axis], step = step, mul(step, shape[axis])
    return tuple(steps[axis] for axis in range(len(shape)))


def offset(index: Sequence[Expr], steps: Sequence[Expr]) -> Expr:
    """The flat offset of `index` under the strides `steps`."""
    return recombine(polynomials.sum_of_products(zip(index, steps, strict=True)))


def ravel(axes: Sequence[Expr]) -> Expr:
    """The row-major iteration number of the loop nest `axes`."""
    return offset(axes, strides([x.extent if isinstance(x, Var) else ONE for x in axes]))


def unravel(position: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The row-major index of the flat offset `position`, which must lie inside `shape`."""
    index = []
    for axis, size in enumerate(shape):
        coarse = floordiv(position, product(shape[axis + 1 :]))
        index.append(mod(coarse, size) if axis or size is ONE else coarse)
    return tuple(index)


def is_multiple(value: Expr, factor: int) -> bool:
    """Whether `value` is sure to be a multiple of `factor`."""
    if isinstance(value, Apply) and value.op in ("minimum", "maximum"):
        return all(is_multiple(side, factor) for side in value.args)
    return divide(value, Const(factor, INT64))[1] is ZERO


def ceildiv(length: Expr, step: int) -> Expr:
    """`length / step`, rounded up."""
    return floordiv(add(length, step - 1), Const(step, INT64))
