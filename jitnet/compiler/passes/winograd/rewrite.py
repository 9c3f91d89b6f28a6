"""Winograd's filtering: a sum over a 3 x 3 window, with fewer multiplications.

The outputs are cut into square tiles. Each tile's patch of the input, and the weights, are mapped
to values at a few points; those are multiplied, point by point; and the products are mapped back.
Tiles of 2 need 4/9 of the multiplications and tiles of 4 a quarter, for a few bits of accuracy.
The gradient of the weights is the same with two of the maps transposed, and the roles swapped.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import gemm_of
from jitnet.compiler.analysis.convolution import WINDOW, Conv3x3, as_conv3x3
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Var, const
from jitnet.compiler.ir.graph import Constant, Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.flatten import assign_strides
from jitnet.compiler.passes.layout.loop_order import order_loops
from jitnet.compiler.passes.layout.split_k import split_reduction
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.passes.winograd import outliers
from jitnet.compiler.passes.winograd.transforms import MAPS, Matrix, mapped, transposed
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate

WEIGHT_TRANSFORMS = {
    tile: Constant(
        (const(tile + WINDOW - 1), const(WINDOW)), FLOAT32, np.array(maps.weights, FLOAT32)
    )
    for tile, maps in MAPS.items()
}

_Place = dict[Expr, Expr]


def winograd(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """A check of the input; then Winograd's kernels if it passes, or else the direct sum."""
    conv = (gemm := gemm_of(kernel)) and not kernel.precision and as_conv3x3(gemm)
    if not (conv and (tile := layouts.cost_model.winograd_tile(conv))):
        return None
    checks, safe, unsafe = outliers.check(kernel, conv, tile)
    *transforms, gemms, rest = _kernels(kernel, conv, tile)
    return [
        *(Piece(x, "it checks Winograd's input for outliers", None, order_loops) for x in checks),
        *(Piece(x, "it is a Winograd input transform", safe, assign_strides) for x in transforms),
        Piece(matched(gemms), "it is Winograd's batched GEMM", safe, split_reduction),
        Piece(rest, None, safe),
        Piece(matched(replace(kernel, is_fallback=True)), "it runs if there are outliers", unsafe),
    ]


def _kernels(kernel: Kernel, whole: Conv3x3, tile: int) -> list[Kernel]:
    """The operands' transforms, the batched GEMM, and the output transform with the epilogue."""
    maps, product = MAPS[tile], whole.gemm
    groups = product.batch(kernel.axes)
    tiles = [index.variable(index.ceildiv(place.extent, tile)) for place in whole.pixels]
    point = [index.variable(const(tile + WINDOW - 1)) for _ in range(2)]
    starts, outer = [mul(number, tile) for number in tiles], [*groups, *whole.samples, *tiles]
    places = _square(whole.pixels, starts, tile)
    taps = _square(whole.offsets, [ZERO, ZERO], WINDOW)
    patch = [_input(whole, place) for place in _square(whole.pixels, starts, tile + WINDOW - 1)]
    spreading, left = _spread(mapped(maps.inputs, patch), point, [*outer, *whole.channels])
    kernels, own = [spreading], [*groups, *whole.channels, *product.n]
    if whole.is_wgrad:
        values = mapped(transposed(maps.products), [_within(whole.other, x) for x in places])
        spreading, right = _spread(values, point, [*outer, *product.n])
        total = build.reduce("add", [*whole.samples, *tiles], build.apply("mul", left, right))
        back = transposed(maps.weights)
        return [*kernels, spreading, *_gathered(kernel, whole, total, point, own, back, taps)]
    if product.is_prepacked:
        right = _weight(whole, WEIGHT_TRANSFORMS[tile], point)
    else:
        values = mapped(maps.weights, [substitute([whole.other], tap)[0] for tap in taps])
        spreading, right = _spread(values, point, own)
        kernels.append(spreading)
    total = build.reduce("add", whole.channels, build.apply("mul", left, right))
    axes = [*outer, *product.n]
    return [*kernels, *_gathered(kernel, whole, total, point, axes, maps.products, places)]


def _square(axes: Sequence[Var], starts: Sequence[Expr], side: int) -> list[_Place]:
    """The values of two axes over a square, row by row."""
    steps = itertools.product(range(side), repeat=2)
    return [dict(zip(axes, map(add, starts, step), strict=True)) for step in steps]


def _kernel(axes: Sequence[Expr], stores: Iterable[Store]) -> Kernel:
    return Kernel(tuple(axis for axis in axes if isinstance(axis, Var)), tuple(stores))


def _buffer(point: Sequence[Expr], axes: Sequence[Expr]) -> tuple[Load, list[Load]]:
    """A new buffer with a plane for each point: its element at `point`, and at each in turn."""
    buffer = Temporary(tuple(map(build.extent, (*point, *axes))), FLOAT32)
    numbers = map(const, range(estimate(build.extent(point[0]))))
    every = (Load(buffer, (*at, *axes), TRUE) for at in itertools.product(numbers, repeat=2))
    return Load(buffer, (*point, *axes), TRUE), list(every)


def _spread(
    values: Sequence[Expr], point: Sequence[Expr], axes: Sequence[Expr]
) -> tuple[Kernel, Expr]:
    """A kernel that stores one of `values` for each point, and the load of that at `point`."""
    load, every = _buffer(point, axes)
    stores = (Store(at.source, at.index, value) for at, value in zip(every, values, strict=True))
    return _kernel(axes, stores), load


def _gathered(
    kernel: Kernel,
    whole: Conv3x3,
    total: Expr,
    point: Sequence[Expr],
    axes: Sequence[Expr],
    back: Matrix,
    places: Sequence[_Place],
) -> tuple[Kernel, Kernel]:
    """A kernel that stores `total` at each point, and one that maps those `back` to `places`."""
    load, every = _buffer(point, axes)
    finish = functools.partial(_finished, kernel, whole.gemm.reduction)
    return (
        _kernel(load.index, [Store(load.source, load.index, total)]),
        _kernel(axes, itertools.chain(*map(finish, places, mapped(back, every)))),
    )


def _real(place: _Place, spare: int = 0) -> Expr:
    """The condition that `place` lies within its axes, or at most `spare` beyond them."""
    return build.all_of(index.at_least(add(build.extent(v), spare - 1), place[v]) for v in place)


def _within(value: Expr, place: _Place) -> Expr:
    """`value` at `place`, and zero where a tile overhangs."""
    return substitute_where(value, place, _real(place))


def _input(whole: Conv3x3, place: _Place) -> Expr:
    """An element of a patch; zero where no window reaches, since a tile may overhang."""
    source = source_of(whole.load)
    position = substitute(whole.load.index, place | dict.fromkeys(whole.offsets, ZERO))
    mask = build.all_of([build.inside(position, source.shape), _real(place, WINDOW - 1)])
    return build.load(source, tuple(position), mask)


def _weight(whole: Conv3x3, table: Constant, point: Sequence[Expr]) -> Expr:
    """A constant weight at `point`, which is worked out when it is packed."""
    weight = whole.other
    for tap, row in zip(whole.offsets, point, strict=True):
        terms = (
            build.apply("mul", Load(table, (row, step), TRUE), *substitute([weight], {tap: step}))
            for step in map(const, range(WINDOW))
        )
        weight = functools.reduce(functools.partial(build.apply, "add"), terms)
    return weight


def _finished(kernel: Kernel, total: Expr, place: _Place, value: Expr) -> Iterator[Store]:
    """The kernel's stores at one place of a tile, where its sum is `value`."""
    clamped = {var: index.minimum(place[var], sub(build.extent(var), 1)) for var in place}
    for store in kernel.with_roots(rewrite(kernel.roots, done={total: value, **clamped})).stores:
        yield replace(store, mask=build.all_of([store.mask, _real(place)]))
