"""Value-range analysis of integer data: `(x >> 4) & 15` lies in [0, 15], whatever `x` holds."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from jitnet.compiler.ir.dtypes import INT8, INT64, UINT8, DType, is_float, is_integer, limits
from jitnet.compiler.ir.expr import FALSE, TRUE, Apply, Const, Expr, Load, Poly, walk
from jitnet.compiler.symbolic import intervals
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

Range: TypeAlias = tuple[int, int]
"""The least and the greatest value."""

_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
"""The operations whose extremes lie at those of their operands."""


def range_of(dtype: DType) -> Range:
    """All values of an integer type."""
    low, high = limits(dtype)
    return int(low), int(high)


def contains(outer: Range, inner: Range) -> bool:
    """Whether all of `inner` lies in `outer`."""
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def byte_type(values: Range) -> DType | None:
    """int8 or else uint8, if it holds `values`."""
    return next((x for x in (INT8, UINT8) if contains(range_of(x), values)), None)


def value_range(root: Expr) -> Range:
    """Bounds on an integer or a bool."""
    found: dict[Expr, Range] = {}
    for expr in walk([root], _operands):
        exact, whole = _unwrapped(expr, [found[x] for x in _operands(expr)]), range_of(expr.dtype)
        found[expr] = exact if exact and contains(whole, exact) else whole
    return found[root]


def may_wrap(expr: Expr) -> bool:
    """Whether an integer operation might give another value in a wider type."""
    exact = _unwrapped(expr, [*map(value_range, _operands(expr))])
    return not (exact and contains(range_of(expr.dtype), exact))


def _is_index(expr: Expr) -> bool:
    return expr.dtype == INT64 and not expr.reads


def _operands(expr: Expr) -> Sequence[Expr]:
    is_arithmetic = isinstance(expr, Apply | Poly) and not _is_index(expr)
    return expr.args if is_arithmetic and not any(is_float(x.dtype) for x in expr.args) else ()


def _unwrapped(expr: Expr, args: list[Range]) -> Range | None:
    """The range of `expr` in unbounded integers, given those of its operands."""
    match expr, args:
        case Const(value=value), _:
            return value, value
        case _ if _is_index(expr):
            low, high = intervals.interval(expr)
            return None if math.isinf(high - low) else (int(low), int(high))
        case Load(source), _ if source.is_reduced_range:
            return -64, 64
        case Poly(terms), _ if all(len(monomial) <= 1 for monomial, _ in terms):
            of = dict(zip(expr.args, args, strict=True))
            ends = [sorted(k * end for end in (of[m[0]] if m else (1, 1))) for m, k in terms]
            return sum(low for low, _ in ends), sum(high for _, high in ends)
        case Apply("cast"), [only]:
            return only
        case Apply("where"), [_, left, right]:
            return min(left[0], right[0]), max(left[1], right[1])
        case Apply("shl" | "shr"), [_, count] if not contains((0, 63), count):
            return None
        case Apply(op), [left, right] if op in _MONOTONIC:
            corners = [*itertools.starmap(_MONOTONIC[op], itertools.product(left, right))]
            return min(corners), max(corners)
        case Apply("and"), _ if tops := [high for low, high in args if low >= 0]:
            return 0, min(tops)
        case Apply("or" | "xor"), [left, right] if min(left[0], right[0]) >= 0:
            return 0, (1 << max(left[1], right[1]).bit_length()) - 1
    return None


def decide_comparisons(root: Expr) -> Expr:
    """Folds the comparisons that value ranges decide, such as a table lookup's bounds check."""

    def change(old: Expr, args: list[Expr]) -> Expr:
        match new := rebuild(old, args):
            case Apply("nonnegative", (gap,)):
                low, high = value_range(gap)
            case Apply("lt" | "le" as op, (left, right)) if is_integer(left.dtype):
                (a, b), (c, d), strict = value_range(left), value_range(right), op == "lt"
                low, high = c - b - strict, d - a - strict
            case _:
                return new
        return TRUE if low >= 0 else FALSE if high < 0 else new

    return rewrite([root], change, enter=lambda expr: expr.reads)[0]
