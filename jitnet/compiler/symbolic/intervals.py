"""Interval analysis and bounds inference for integer expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from jitnet.compiler.ir.dtypes import INT64, is_float, limits
from jitnet.compiler.ir.expr import ZERO, Apply, Const, Expr, Poly, RuntimeSize, Symbol, Var
from jitnet.compiler.symbolic.polynomials import add, atoms, divide, linear, mul, sub

LARGEST_SIZE = 2**48
"""No size reaches this, so `min(size, INT64_MAX)` needs no guard."""

_UNBOUNDED = (-math.inf, math.inf)
_MAX_DEPTH = 64  # limits the recursion into expressions that read data


def interval(expr: Expr) -> tuple[float, float]:
    """Inclusive numeric bounds `(low, high)` on `expr`."""
    return _interval(expr, _MAX_DEPTH) if expr.reads else _pure_interval(expr)


@functools.lru_cache(maxsize=1 << 14)  # not for data: a cached load would keep its weights alive
def _pure_interval(expr: Expr) -> tuple[float, float]:
    return _interval(expr, _MAX_DEPTH)


def _interval(expr: Expr, depth: int) -> tuple[float, float]:
    def of(part: Expr) -> tuple[float, float]:
        return _interval(part, depth // 2) if part.reads else _pure_interval(part)

    low, high = _UNBOUNDED
    match expr if depth else None:
        case Const(literal=int(value)):
            return value, value
        case RuntimeSize(low=floor, bound=bound):
            return floor, of(bound)[1]
        case Symbol(low=floor):
            return floor, LARGEST_SIZE
        case Var(extent=extent):
            return 0, max(of(extent)[1] - 1, 0)
        case Poly(terms=terms):
            spans = [functools.reduce(_times, map(of, m), (k, k)) for m, k in terms]  # type: ignore[arg-type]
            low, high = sum(span[0] for span in spans), sum(span[1] for span in spans)
            if expr.reads and max(-low, high) >= 2**63:
                return _UNBOUNDED  # data may overflow, and then it wraps
            return low, high
        case Apply("floordiv" | "mod", (_, divisor), dtype) if dtype != INT64 or of(divisor)[0] < 1:
            pass
        case Apply("index_div" | "floordiv", (value, divisor)):
            (low, high), (least, most) = of(value), of(divisor)
            least = max(least, 1)
            ends = [x if math.isinf(x) else x // d for x in (low, high) for d in (least, most)]
            return min(ends), max(ends)
        case Apply("index_mod" | "mod", (_, divisor)):
            return 0, of(divisor)[1] - 1
        case Apply("minimum" | "maximum" as op, (left, right)):
            pick = min if op == "minimum" else max
            (a, b), (c, d) = of(left), of(right)
            return pick(a, c), pick(b, d)
        case Apply("where", (_, left, right)):
            (a, b), (c, d) = of(left), of(right)
            return min(a, c), max(b, d)
        case Apply("and" | "or" | "xor" as op, (left, right), dtype) if dtype == INT64:
            tops = [top for bottom, top in (of(left), of(right)) if bottom >= 0 and top < math.inf]
            if op == "and" and tops:
                return 0, min(tops)
            if len(tops) == 2:
                return 0, (1 << int(max(tops)).bit_length()) - 1
        case Apply("cast", (value,)) if value.dtype.itemsize < 8 and expr.dtype == INT64:
            return _UNBOUNDED if is_float(value.dtype) else limits(value.dtype)
    return low, high


def _times(left: tuple[float, float], right: tuple[float, float]) -> tuple[float, float]:
    ends = [a * b if a and b else 0 for a in left for b in right]
    return min(ends), max(ends)


def nonnegative(expr: Expr) -> bool:
    """Whether `expr >= 0` is certain. False means only that no proof was found."""
    low, high = interval(expr)
    if low >= 0 or high < 0:
        return low >= 0
    return not math.isinf(low) and (_prove if expr.reads else _prove_cached)(expr)


def _prove(expr: Expr) -> bool:
    least = symbolic_bound(expr, upper=False)
    if least is not expr:
        return least is not None and nonnegative(least)
    for atom in atoms(expr):  # only sizes are left: set one with a positive slope to its minimum
        parts, low = linear(expr, atom), interval(atom)[0]
        if parts and not math.isinf(low) and nonnegative(parts[0]):
            return nonnegative(add(mul(parts[0], int(low)), parts[1]))
    return False


_prove_cached = functools.lru_cache(maxsize=1 << 14)(_prove)


def symbolic_bound(
    expr: Expr, *, upper: bool, is_nonnegative: Callable[[Expr], bool] = nonnegative
) -> Expr | None:
    """An upper or lower bound on `expr` over all its variables, as a size, or None."""
    while not expr.is_size:
        varying = [atom for atom in atoms(expr) if not atom.is_size]
        atom = max(varying, key=_depth)
        parts = linear(expr, atom)
        if parts is None:
            return None
        slope, rest = parts
        if is_nonnegative(slope):
            end = _atom_bound(atom, upper, is_nonnegative)
        elif is_nonnegative(sub(0, slope)):
            end = _atom_bound(atom, not upper, is_nonnegative)
        else:
            return None
        if end is None:
            return None
        expr = add(mul(slope, end), rest)
    return expr


def _depth(atom: Expr) -> tuple[object, ...]:
    """Sorts inner loops last. Their extents may cancel against the atoms of outer ones."""
    return max((x.serial for x in atom.free if isinstance(x, Var)), default=0), atom.order


def _atom_bound(atom: Expr, upper: bool, is_nonnegative: Callable[[Expr], bool]) -> Expr | None:
    """A bound on one atom, in terms of older variables and sizes."""

    def of(part: Expr) -> Expr | None:
        return symbolic_bound(part, upper=upper, is_nonnegative=is_nonnegative)

    match atom:
        case Var(extent=size) | Apply("index_mod", (_, size)):
            return sub(size, 1) if upper else ZERO
        case Apply("index_div", (value, divisor)) if divisor.is_size and not value.reads:
            end = of(value)
            return end and _floordiv(end, divisor)
        case Apply("minimum" | "maximum" | "where" as op, (*_, left, right)):
            ends = [end for end in (of(left), of(right)) if end is not None]
            either = op == ("minimum" if upper else "maximum")  # then each side is a bound
            if len(ends) == 2:
                larger = ends if nonnegative(sub(ends[0], ends[1])) else ends[::-1]
                if nonnegative(sub(*larger)):
                    return larger[either == upper]
                return Apply("maximum" if either != upper else "minimum", tuple(ends), INT64)
            return ends[0] if ends and either else None
    number = interval(atom)[upper]
    return None if math.isinf(number) else add(int(number))


def _floordiv(size: Expr, divisor: Expr) -> Expr:
    """`size // divisor`, simplified where `size` is a multiple or just short of one."""
    if isinstance(size, Const) and isinstance(divisor, Const):
        return add(size.value // divisor.value)
    for short in (0, 1):
        exact, rest = divide(add(size, short), divisor)
        if rest is ZERO:
            return sub(exact, short)
    return Apply("index_div", (size, divisor), INT64)
