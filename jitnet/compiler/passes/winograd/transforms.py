"""The linear maps of Winograd's method, which evaluate and interpolate at a few points."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.symbolic import build

Matrix = Sequence[Sequence[float]]


class Maps(NamedTuple):
    """The three maps along one axis."""

    inputs: Matrix
    weights: Matrix
    products: Matrix


MAPS = {
    2: Maps(  # at 0, 1, -1 and infinity
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: Maps(  # and at 2 and -2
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
"""For each side of a tile."""


def transposed(matrix: Matrix) -> Matrix:
    """The map that takes gradients the other way."""
    return list(zip(*matrix, strict=True))


def mapped(matrix: Matrix, square: Sequence[Expr]) -> list[Expr]:
    """`matrix` applied along both axes of `square`, whose elements lie row by row."""
    for _ in range(2):
        width = len(matrix[0])
        lines = [square[start : start + width] for start in range(0, len(square), width)]
        square = [_combination(factors, line) for factors in matrix for line in lines]
    return list(square)


def _combination(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    """The sum of the products. Factors that differ only in sign share one multiplication."""
    terms, parts = list(zip(factors, values, strict=True)), []
    for size in sorted({abs(factor) for factor in factors} - {0}):
        sign, total = _signed_sum([term for term in terms if abs(term[0]) == size])
        parts.append((sign, build.apply("mul", total, const(size, FLOAT32))))
    sign, total = _signed_sum(parts)
    return total if sign > 0 else build.apply("neg", total)


def _signed_sum(terms: Sequence[tuple[float, Expr]]) -> tuple[float, Expr]:
    """The sum of the values, each with the sign of its number; itself as a number and a value."""
    (lead, first), *rest = sorted(terms, key=lambda term: term[0] < 0)
    return lead, functools.reduce(
        lambda total, term: build.apply("add" if term[0] * lead > 0 else "sub", total, term[1]),
        rest,
        first,
    )
