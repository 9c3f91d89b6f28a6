"""Integer sums and products in normal form.

Every int64 expression is a polynomial over *atoms*: symbols, variables, and anything that is
not a sum or a product. Sizes and indices share this algebra, since strides may be symbolic.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import ONE, ZERO, Const, Expr, Monomial, Poly

Terms: TypeAlias = dict[Monomial, int]
Integer: TypeAlias = Expr | int


def terms(value: Integer) -> Terms:
    """A fresh map from each monomial of `value` to its factor; `()` keys the constant."""
    if isinstance(value, Poly):
        return dict(value.terms)
    if isinstance(value, Const):
        value = int(value.literal)
    if isinstance(value, int):
        return {(): value} if value else {}
    return {(value,): 1}


def from_terms(parts: Terms) -> Expr:
    """The one expression that has these terms."""
    kept = [term for term in parts.items() if term[1]]
    if not kept:
        return ZERO
    if len(kept) == 1:
        monomial, factor = kept[0]
        if not monomial:
            return Const(factor, INT64)
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return Poly(tuple(sorted(kept, key=lambda term: rank(term[0]))))


def rank(monomial: Monomial) -> tuple[Any, ...]:
    """Sorts monomials from the highest degree down to the constant."""
    return (-len(monomial), *[atom.order for atom in monomial])


def total(values: Iterable[Integer]) -> Expr:
    """The sum of `values`."""
    parts: Terms = {}
    for value in values:
        for monomial, factor in terms(value).items():
            parts[monomial] = parts.get(monomial, 0) + factor
    return from_terms(parts)


def add(*values: Integer) -> Expr:
    """The sum of the arguments."""
    return total(values)


def sub(left: Integer, right: Integer) -> Expr:
    """`left - right`."""
    parts = terms(left)
    for monomial, factor in terms(right).items():
        parts[monomial] = parts.get(monomial, 0) - factor
    return from_terms(parts)


def multiply_terms(left: Terms, right: Terms) -> Terms:
    """The terms of a product."""
    parts: Terms = {}
    for first, a in left.items():
        for second, b in right.items():
            monomial = first + second
            if first and second:
                monomial = tuple(sorted(monomial, key=lambda atom: atom.order))
            parts[monomial] = parts.get(monomial, 0) + a * b
    return parts


def product(values: Iterable[Integer]) -> Expr:
    """The product of `values`."""
    parts: Terms = {(): 1}
    for value in values:
        if value is not ONE:
            parts = multiply_terms(parts, terms(value))
    return from_terms(parts)


def mul(*values: Integer) -> Expr:
    """The product of the arguments."""
    return product(values)


def atoms(value: Expr) -> tuple[Expr, ...]:
    """What `value` is a polynomial of."""
    return value.args if isinstance(value, Poly | Const) else (value,)


def linear(value: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """`(slope, rest)` with `value == slope * atom + rest`, or None where `atom` is squared."""
    slope: Terms = {}
    rest: Terms = {}
    for monomial, factor in terms(value).items():
        others = tuple(other for other in monomial if other is not atom)
        if len(monomial) - len(others) > 1:
            return None
        (rest if others == monomial else slope)[others] = factor
    return from_terms(slope), from_terms(rest)


def stride(value: Expr, var: Expr) -> Expr | None:
    """How far `value` moves when `var` grows by one, or None where that is not steady."""
    if var not in value.free:
        return ZERO
    if any(atom is not var and var in atom.free for atom in atoms(value)):
        return None
    moving = {monomial: factor for monomial, factor in terms(value).items() if var in monomial}
    if any(monomial.count(var) > 1 for monomial in moving):
        return None
    return from_terms({tuple(x for x in m if x is not var): k for m, k in moving.items()})


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, or None where it lacks one of them."""
    left = list(monomial)
    for atom in factors:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def divide(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`(whole, rest)` with `value == whole * divisor + rest`, by long division."""
    under = terms(divisor)
    lead = min(under, key=rank)
    whole: Terms = {}
    rest: Terms = {}
    left = terms(value)
    while left:
        monomial = min(left, key=rank)
        factor = left.pop(monomial)
        times = without(monomial, lead)
        if times is None or factor % under[lead]:
            rest[monomial] = factor
            continue
        whole[times] = factor // under[lead]
        for taken, amount in multiply_terms({times: whole[times]}, under).items():
            if taken != monomial:
                left[taken] = left.get(taken, 0) - amount
    return from_terms(whole), from_terms(rest)
