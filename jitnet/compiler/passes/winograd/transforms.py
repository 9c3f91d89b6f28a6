"""Winograd's transform matrices, which evaluate and interpolate polynomials at a few points."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.symbolic import build

Matrix = Sequence[Sequence[float]]


class Transforms(NamedTuple):
    """The matrices B.T, G and A.T."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix


TRANSFORMS = {
    2: Transforms(  # at 0, 1, -1 and infinity
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: Transforms(  # and at 2 and -2
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}
"""Keyed by the side of the output tile."""


def transposed(matrix: Matrix) -> Matrix:
    """The transpose of `matrix`."""
    return list(zip(*matrix, strict=True))


def transformed(matrix: Matrix, square: Sequence[Expr]) -> list[Expr]:
    """`matrix @ square @ matrix.T`, with `square` and the result flattened row-major."""
    for _ in range(2):
        width = len(matrix[0])
        lines = [square[start : start + width] for start in range(0, len(square), width)]
        square = [_combination(factors, line) for factors in matrix for line in lines]
    return list(square)


def _combination(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    """A linear combination. Coefficients that differ only in sign share one multiplication."""
    terms, parts = list(zip(factors, values, strict=True)), []
    for size in sorted({abs(factor) for factor in factors} - {0}):
        sign, total = _signed_sum([term for term in terms if abs(term[0]) == size])
        parts.append((sign, build.apply("mul", total, const(size, FLOAT32))))
    sign, total = _signed_sum(parts)
    return total if sign > 0 else build.apply("neg", total)


def _signed_sum(terms: Sequence[tuple[float, Expr]]) -> tuple[float, Expr]:
    """Sums the values with the signs of their coefficients. Returns (sign, expression)."""
    (lead, first), *rest = sorted(terms, key=lambda term: term[0] < 0)
    return lead, functools.reduce(
        lambda total, term: build.apply("add" if term[0] * lead > 0 else "sub", total, term[1]),
        rest,
        first,
    )
