"""Polynomials with integer coefficients: the normal form of indices and sizes.

Every int64 expression is a polynomial over *atoms*: symbols, variables, and anything that is not a
sum or a product. Sizes and indices share this algebra, since strides may be symbolic.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from jitnet.compiler.ir.expr import ONE, ZERO, Const, Expr, Monomial, Poly, const

Terms: TypeAlias = dict[Monomial, int]
Integer: TypeAlias = Expr | int


def terms(value: Integer) -> Terms:
    """A new dict from each monomial of `value` to its coefficient; `()` keys the constant term."""
    if isinstance(value, Poly):
        return dict(value.terms)
    if isinstance(value, Const):
        value = int(value.literal)
    if isinstance(value, int):
        return {(): value} if value else {}
    return {(value,): 1}


def from_terms(parts: Terms) -> Expr:
    """The canonical expression with these terms."""
    kept = [term for term in parts.items() if term[1]]
    if not kept:
        return ZERO
    if len(kept) == 1:
        monomial, k = kept[0]
        if not monomial:
            return const(k)
        if k == 1 and len(monomial) == 1:
            return monomial[0]
    else:
        kept.sort(key=lambda term: _rank(term[0]))
    return Poly(tuple(kept))


def _rank(monomial: Monomial) -> tuple[Any, ...]:
    """The sort key of a monomial: highest degree first, the constant last."""
    return (-len(monomial), *[atom.order for atom in monomial])


def add(*values: Integer) -> Expr:
    parts: Terms = {}
    for value in values:
        for monomial, k in terms(value).items():
            parts[monomial] = parts.get(monomial, 0) + k
    return from_terms(parts)


def sub(left: Integer, right: Integer) -> Expr:
    parts = terms(left)
    for monomial, k in terms(right).items():
        parts[monomial] = parts.get(monomial, 0) - k
    return from_terms(parts)


def _multiply(left: Terms, right: Terms) -> Terms:
    parts: Terms = {}
    for first, a in left.items():
        for second, b in right.items():
            monomial = first + second
            if first and second:
                monomial = tuple(sorted(monomial, key=lambda atom: atom.order))
            parts[monomial] = parts.get(monomial, 0) + a * b
    return parts


def _product(values: Iterable[Integer]) -> Terms:
    parts: Terms = {(): 1}
    for value in values:
        if value is not ONE:
            parts = _multiply(parts, terms(value))
    return parts


def product(values: Iterable[Integer]) -> Expr:
    return from_terms(_product(values))


def sum_of_products(products: Iterable[Iterable[Integer]]) -> Expr:
    """Quicker than `add` over `product`, since it builds no expression for each."""
    parts: Terms = {}
    for factors in products:
        for monomial, k in _product(factors).items():
            parts[monomial] = parts.get(monomial, 0) + k
    return from_terms(parts)


def mul(*values: Integer) -> Expr:
    return product(values)


def atoms(value: Expr) -> tuple[Expr, ...]:
    """The atoms that `value` is a polynomial in."""
    return value.args if isinstance(value, Poly | Const) else (value,)


def linear(value: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """`(slope, rest)` with `value == slope * atom + rest`, or None where `atom` is squared."""
    slope: Terms = {}
    rest: Terms = {}
    for monomial, k in terms(value).items():
        others = tuple(other for other in monomial if other is not atom)
        if len(monomial) - len(others) > 1:
            return None
        (rest if others == monomial else slope)[others] = k
    return from_terms(slope), from_terms(rest)


def stride(value: Expr, var: Expr) -> Expr | None:
    """The change in `value` when `var` grows by one, or None if `value` is not affine in `var`."""
    if var not in value.free:
        return ZERO
    if any(atom is not var and var in atom.free for atom in atoms(value)):
        return None
    moving = {monomial: k for monomial, k in terms(value).items() if var in monomial}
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
    """Polynomial long division: `(q, r)` with `value == q * divisor + r`."""
    divisor_terms = terms(divisor)
    lead = min(divisor_terms, key=_rank)
    quotient: Terms = {}
    rest: Terms = {}
    left = terms(value)
    while left:
        monomial = min(left, key=_rank)
        k = left.pop(monomial)
        times = without(monomial, lead)
        if times is None or k % divisor_terms[lead]:
            rest[monomial] = k
            continue
        quotient[times] = k // divisor_terms[lead]
        for taken, amount in _multiply({times: quotient[times]}, divisor_terms).items():
            if taken != monomial:
                left[taken] = left.get(taken, 0) - amount
    return from_terms(quotient), from_terms(rest)
