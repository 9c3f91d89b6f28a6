"""Winograd convolution F(2x2, 3x3) and F(4x4, 3x3), with 4/9 and 1/4 of the multiplications.

    y = conv3x3(x, w)    ->    V = B.T d B; M[p] = V[p] @ U[p]; y = A.T M A    with U = G w G.T

Here d is a tile's input patch, and p an interpolation point. The weight gradient is the same with
A and G transposed and swapped. It costs a few bits of accuracy, so it applies only in float32, and
only to operands that pass the check in `outliers`.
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
from jitnet.compiler.passes.winograd.transforms import TRANSFORMS, transformed, transposed
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate

WEIGHT_TRANSFORMS = {
    tile: Constant(
        (const(tile + WINDOW - 1), const(WINDOW)), FLOAT32, np.array(matrices.weights, FLOAT32)
    )
    for tile, matrices in TRANSFORMS.items()
}

_Position = dict[Expr, Expr]


def winograd(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """A check of the operands; then Winograd's kernels if it passes, or else the direct sum."""
    conv = (gemm := gemm_of(kernel)) and not kernel.precision and as_conv3x3(gemm)
    if not conv:
        return None
    fixed = [(s.target, s.index) for s in kernel.stores if s.target in layouts.strides]
    accesses = (conv.load.source, conv.load.index), *fixed[:1]
    transposes = sum(layouts.distances(*x).get(conv.pixels[-1]) == 1 for x in accesses)
    if not (tile := layouts.cost_model.winograd_tile(conv, transposes, layouts.is_inference)):
        return None
    checks, safe, unsafe = outliers.check(kernel, conv, tile)
    *transforms, gemms, rest = _kernels(kernel, conv, tile)
    return [
        *(Piece(x, "it checks for outliers before Winograd", None, order_loops) for x in checks),
        *(Piece(x, "it is a Winograd input transform", safe, assign_strides) for x in transforms),
        Piece(matched(gemms), "it is Winograd's batched GEMM", safe, split_reduction),
        Piece(rest, None, safe),
        Piece(matched(replace(kernel, is_fallback=True)), "it runs if there are outliers", unsafe),
    ]


def _kernels(kernel: Kernel, conv: Conv3x3, tile: int) -> list[Kernel]:
    """The operands' transforms, the batched GEMM, and the output transform with the epilogue."""
    matrices, gemm = TRANSFORMS[tile], conv.gemm
    groups = gemm.batch(kernel.axes)
    tiles = [index.variable(index.ceildiv(at.extent, tile)) for at in conv.pixels]
    point = [index.variable(const(tile + WINDOW - 1)) for _ in range(2)]
    starts, outer = [mul(number, tile) for number in tiles], [*groups, *conv.samples, *tiles]
    pixels = _square(conv.pixels, starts, tile)
    offsets = _square(conv.offsets, [ZERO, ZERO], WINDOW)
    patch = [_input(conv, at) for at in _square(conv.pixels, starts, tile + WINDOW - 1)]
    values = transformed(matrices.inputs, patch)
    transform, a = _transform_kernel(values, point, [*outer, *conv.channels])
    kernels = [transform]
    own: list[Expr] = [*groups, *conv.channels, *gemm.n]
    if conv.is_wgrad:
        values = transformed(transposed(matrices.outputs), [_within(conv.other, x) for x in pixels])
        transform, b = _transform_kernel(values, point, [*outer, *gemm.n])
        kernels.append(transform)
        k, axes, back, results = [*conv.samples, *tiles], own, transposed(matrices.weights), offsets
    else:
        k, axes, back, results = [*conv.channels], [*outer, *gemm.n], matrices.outputs, pixels
        if gemm.is_prepacked:
            b = _weight(conv, WEIGHT_TRANSFORMS[tile], point)
        else:
            weights = [substitute([conv.other], offset)[0] for offset in offsets]
            transform, b = _transform_kernel(transformed(matrices.weights, weights), point, own)
            kernels.append(transform)
    load, planes = _buffer(point, axes)
    sums = Store(load.source, load.index, build.reduce("add", k, build.apply("mul", a, b)))
    epilogue = functools.partial(_epilogue, kernel, gemm.reduction)
    stores = itertools.chain(*map(epilogue, results, transformed(back, planes)))
    return [*kernels, _kernel(load.index, [sums]), _kernel(axes, stores)]


def _square(axes: Sequence[Var], starts: Sequence[Expr], side: int) -> list[_Position]:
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


def _transform_kernel(
    values: Sequence[Expr], point: Sequence[Expr], axes: Sequence[Expr]
) -> tuple[Kernel, Expr]:
    """A kernel that stores one of `values` for each point, and the load of that at `point`."""
    load, every = _buffer(point, axes)
    stores = (Store(at.source, at.index, value) for at, value in zip(every, values, strict=True))
    return _kernel(axes, stores), load


def _in_bounds(at: _Position, spare: int = 0) -> Expr:
    """The condition that `at` lies within its axes, or at most `spare` beyond them."""
    return build.all_of(index.at_least(add(build.extent(v), spare - 1), at[v]) for v in at)


def _within(value: Expr, at: _Position) -> Expr:
    """`value` at `at`, and zero where a tile overhangs."""
    return substitute_where(value, at, _in_bounds(at))


def _input(conv: Conv3x3, at: _Position) -> Expr:
    """An element of a patch; zero where no window reaches, since a tile may overhang."""
    source = source_of(conv.load)
    position = substitute(conv.load.index, at | dict.fromkeys(conv.offsets, ZERO))
    mask = build.all_of([build.inside(position, source.shape), _in_bounds(at, WINDOW - 1)])
    return build.load(source, tuple(position), mask)


def _weight(conv: Conv3x3, matrix: Constant, point: Sequence[Expr]) -> Expr:
    """The transformed constant weight at `point`, which prepacking evaluates."""
    weight = conv.other
    for offset, row in zip(conv.offsets, point, strict=True):
        terms = (
            build.apply("mul", Load(matrix, (row, i), TRUE), *substitute([weight], {offset: i}))
            for i in map(const, range(WINDOW))
        )
        weight = functools.reduce(functools.partial(build.apply, "add"), terms)
    return weight


def _epilogue(kernel: Kernel, reduction: Expr, at: _Position, value: Expr) -> Iterator[Store]:
    """The kernel's stores at one position of a tile, where its reduction is `value`."""
    clamped = {var: index.minimum(at[var], sub(build.extent(var), 1)) for var in at}
    roots = rewrite(kernel.roots, done={reduction: value, **clamped})
    for store in kernel.with_roots(roots).stores:
        yield replace(store, mask=build.all_of([store.mask, _in_bounds(at)]))
