"""Winograd's filtering: a sum over a 3 x 3 window, with fewer multiplications.

The outputs are cut into square tiles. Each tile's patch of the input, and the weights, are mapped
to values at a few points; those are multiplied, point by point; and the products are mapped back.
Tiles of 2 need 4/9 of the multiplications and tiles of 4 a quarter, for a few bits of accuracy.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jitnet.compiler import build, index, polynomials
from jitnet.compiler.contraction import Contraction
from jitnet.compiler.dtypes import FLOAT32
from jitnet.compiler.ir import TRUE, ZERO, Expr, Load, Var, const
from jitnet.compiler.nodes import Constant, Node, Staged, source_of
from jitnet.compiler.polynomials import add, mul, sub
from jitnet.compiler.program import Kernel, Store
from jitnet.compiler.rewriting import rewrite, substitute

TAPS = 3
Matrix = Sequence[Sequence[float]]


class _Maps(NamedTuple):
    """The three linear maps along one axis."""

    inputs: Matrix
    weights: Constant
    products: Matrix


def _table(rows: Matrix) -> Constant:
    return Constant((const(len(rows)), const(TAPS)), FLOAT32, np.array(rows, FLOAT32))


_MAPS = {
    2: _Maps(  # at 0, 1, -1 and infinity
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        _table([[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]]),
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: _Maps(  # and at 2 and -2
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        _table(
            [
                [1 / 4, 0, 0],
                [-1 / 6, -1 / 6, -1 / 6],
                [-1 / 6, 1 / 6, -1 / 6],
                [1 / 24, 1 / 12, 1 / 6],
                [1 / 24, -1 / 12, 1 / 6],
                [0, 0, 1],
            ]
        ),
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}
TILES = tuple(_MAPS)
TABLES = tuple(maps.weights for maps in _MAPS.values())


@dataclass(frozen=True)
class Filter:
    """A contraction whose left factor reads at `place + tap` along two axes."""

    product: Contraction
    load: Load
    places: tuple[Var, ...]
    taps: tuple[Var, ...]

    @property
    def channels(self) -> list[Var]:
        """The other summed axes."""
        return [var for var in self.product.depth if var not in self.taps]


def filter_of(product: Contraction) -> Filter | None:
    """`product` as a filter, if it slides constant float32 weights over a plain or padded read."""
    load = product.left
    if not (product.weighted and isinstance(load, Load) and load.dtype == FLOAT32):
        return None
    padding = build.inside(load.index, source_of(load).shape)
    if load.mask not in (TRUE, padding) or any(i.reads for i in load.index):
        return None
    pairs = [
        (place, tap)
        for place, tap in itertools.product(product.rows, product.depth)
        if tap.extent is const(TAPS) and all(_slides(i, place, tap) for i in load.index)
    ]
    if len(pairs) != 2 or len({*pairs[0], *pairs[1]}) != 4:
        return None
    return Filter(product, load, *zip(*pairs, strict=True))


def _slides(position: Expr, place: Var, tap: Var) -> bool:
    """Whether `position` depends on the two only through their sum."""
    step = polynomials.stride(position, place)
    return step is not None and step.is_size and step is polynomials.stride(position, tap)


def _sum(terms: Iterator[Expr]) -> Expr:
    return functools.reduce(functools.partial(build.apply, "add"), terms)


def _signed_sum(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """The sum of the values, each with the sign of its number, over the sign of the first."""
    (lead, total), *rest = terms
    for number, value in rest:
        total = build.apply("add" if number * lead > 0 else "sub", total, value)
    return total


def _combination(factors: Sequence[float], values: Sequence[Expr]) -> Expr:
    """The sum of the products. Factors that differ only in sign share one multiplication."""
    terms, parts = sorted(zip(factors, values, strict=True), key=lambda term: term[0] < 0), []
    for size in sorted({abs(factor) for factor in factors} - {0}):
        alike = [term for term in terms if abs(term[0]) == size]
        parts.append((alike[0][0], build.apply("mul", _signed_sum(alike), const(size, FLOAT32))))
    return _signed_sum(sorted(parts, key=lambda part: part[0] < 0))


def _mapped(matrix: Matrix, square: Sequence[Expr]) -> list[Expr]:
    """`matrix` applied along both axes of `square`, whose elements lie row by row."""
    for _ in range(2):
        width = len(matrix[0])
        lines = [square[start : start + width] for start in range(0, len(square), width)]
        square = [_combination(factors, line) for factors in matrix for line in lines]
    return list(square)


def stages(kernel: Kernel, whole: Filter, tile: int) -> tuple[Kernel, Kernel, Kernel]:
    """`kernel` as three: the map of its inputs, their products, and the map back with the rest."""
    maps, side, product = _MAPS[tile], tile + TAPS - 1, whole.product
    tiles = [index.variable(index.covering(p.extent, tile)) for p in whole.places]
    others = [axis for axis in kernel.axes if axis not in (*whole.places, *product.columns)]
    outer, point = (*others, *tiles), [index.variable(const(side)) for _ in range(2)]
    points = [(const(a), const(b)) for a, b in itertools.product(range(side), repeat=2)]

    def places(size: int) -> Iterator[dict[Expr, Expr]]:
        for steps in itertools.product(range(size), repeat=2):
            starts = (mul(number, tile) for number in tiles)
            yield dict(zip(whole.places, map(add, starts, steps), strict=True))

    def buffer(*axes: Expr) -> Node:
        return Staged(tuple(map(build.extent, (*point, *outer, *axes))), FLOAT32)

    inputs, products = buffer(*whole.channels), buffer(*product.columns)
    patch = _mapped(maps.inputs, [_input(whole, place) for place in places(side)])
    spread = (
        Store(inputs, (*at, *outer, *whole.channels), x)
        for at, x in zip(points, patch, strict=True)
    )
    left = Load(inputs, (*point, *outer, *whole.channels), TRUE)
    term = build.apply("mul", left, _weight(whole, maps.weights, point))
    axes = (*point, *outer, *product.columns)
    multiplied = Store(products, axes, build.reduce("add", whole.channels, term))
    totals = _mapped(maps.products, [Load(products, (*at, *axes[2:]), TRUE) for at in points])
    finished = map(functools.partial(_finished, kernel, product.total), places(tile), totals)
    return (
        _kernel((*outer, *whole.channels), *spread),
        _kernel(axes, multiplied),
        _kernel(axes[2:], *itertools.chain(*finished)),
    )


def _kernel(axes: Sequence[Expr], *stores: Store) -> Kernel:
    return Kernel(tuple(axis for axis in axes if isinstance(axis, Var)), stores)


def _input(whole: Filter, place: dict[Expr, Expr]) -> Expr:
    """An element of a patch; zero where no window reaches, since a tile may overhang."""
    source = source_of(whole.load)
    position = substitute(whole.load.index, place | dict.fromkeys(whole.taps, ZERO))
    reached = [index.at_least(add(var.extent, TAPS - 2), place[var]) for var in whole.places]
    mask = build.all_of([build.inside(position, source.shape), *reached])
    return build.load(source, tuple(position), mask)


def _weight(whole: Filter, table: Constant, point: Sequence[Expr]) -> Expr:
    """The weight at `point`. It is constant, so it is worked out when it is packed."""
    weight = whole.product.right
    for tap, row in zip(whole.taps, point, strict=True):
        weight = _sum(
            build.apply("mul", Load(table, (row, step), TRUE), *substitute([weight], {tap: step}))
            for step in map(const, range(TAPS))
        )
    return weight


def _finished(kernel: Kernel, total: Expr, place: dict[Expr, Expr], value: Expr) -> Iterator[Store]:
    """The kernel's stores at one place of a tile, where its sum is `value`."""
    lasts = {var: sub(build.extent(var), 1) for var in place}
    real = [index.at_least(lasts[var], place[var]) for var in place]
    clamped = {var: index.minimum(place[var], lasts[var]) for var in place}
    for store in kernel.with_roots(rewrite(kernel.roots, done={total: value, **clamped})).stores:
        yield replace(store, mask=build.all_of([store.mask, *real]))
