"""Deciding at run time whether a 3 x 3 convolution's operands are safe for Winograd's method.

The transforms mix a tile's whole input patch, so a NaN, or the rounding error of a huge value,
would reach outputs whose window lacks it. One kernel takes the largest magnitude in each 2 x 2
block of pixels. Every window holds a whole block, so where the blocks of a patch are of like
magnitude, so are the patch and each of its windows. Otherwise the layer runs as a direct sum.

They mix a filter's taps too, so a huge weight's rounding error would reach outputs where it meets
only zeros or padding. So the largest magnitude is also taken at each tap of a filter, in each half
of the channels, and these must be alike: a huge window leaves the other half as it was. So must the
taps of each channel, whose unit may be too small for an outlier to show in its filter. The filters
are not halved, since those of a pretrained net's dead channels differ by a factor of a thousand.
For constant weights these maxima are constant-folded.

Magnitudes are compared by their bits, which sort as the floats do, with NaN above infinity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.convolution import WINDOW, Conv3x3
from jitnet.compiler.ir.dtypes import FLOAT32, INT32, INT64
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Source, Var, const
from jitnet.compiler.ir.graph import Node, Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate

_BLOCK = 2
_DOUBLING = 1 << 23  # what a factor of two adds to the bits of a float32
_WIDEST_RANGE = 7 * _DOUBLING  # the blocks of a patch may differ by a factor of 128
_WIDEST_WEIGHTS = 9 * _DOUBLING  # a factor of 512; pretrained ResNets stay within 40
_LARGEST = (127 + 100) * _DOUBLING  # from 2 ** 100 on, the sums that follow might overflow
_GROWTH = 128  # bounds the input transform's gain, so that its overflow shows as an infinity


class Check(NamedTuple):
    """Kernels that set one of two int64 flags to one, and the other to zero."""

    kernels: list[Kernel]
    is_safe: Node
    is_unsafe: Node


class _WeightRange(NamedTuple):
    """The magnitudes of each filter's weights, or of each channel's."""

    kernels: list[Kernel]
    largest: Expr
    is_uneven: Expr
    """One if any of them holds an outlier, and otherwise zero."""


def check(kernel: Kernel, conv: Conv3x3, tile: int) -> Check:
    """The check for the convolution `conv` of `kernel`, in tiles of side `tile`."""
    gemm = conv.gemm
    groups = [axis for axis in kernel.axes if axis not in (*gemm.m, *gemm.n)]
    images, kernels, unsafe = [*groups, *conv.samples], list[Kernel](), list[Expr]()
    operands = [(functools.partial(_input, conv), conv.channels)]
    if conv.is_wgrad:
        operands.append((functools.partial(_cotangent, conv), list(gemm.n)))
        weight: Expr = const(1, FLOAT32)
    else:
        by_filter = _weight_range(conv, [*groups, *gemm.n], conv.channels, by_half=True)
        by_channel = _weight_range(conv, [*groups, *conv.channels], gemm.n, by_half=False)
        kernels += [*by_filter.kernels, *by_channel.kernels]
        unsafe += [by_filter.is_uneven, by_channel.is_uneven]
        weight = by_channel.largest  # scales each channel, so that its unit does not matter
    for element, channels in operands:
        reducing, maxima = _block_maxima(conv, tile, images, channels, element, weight)
        kernels.append(reducing)
        unsafe.append(_has_uneven_patch(conv, tile, images, maxima.source))
    found = build.cast(_combined("maximum", [const(0, INT32), *unsafe]), INT64)
    is_safe, is_unsafe = Temporary((), INT64), Temporary((), INT64)
    stores = Store(is_safe, (), build.apply("sub", const(1), found)), Store(is_unsafe, (), found)
    return Check([*kernels, Kernel((), stores)], is_safe, is_unsafe)


def _stored(axes: Sequence[Expr], value: Expr) -> tuple[Kernel, Load]:
    """A kernel that stores `value` in a new buffer, and the load of it."""
    buffer = Temporary(tuple(map(build.extent, axes)), value.dtype)
    loops = tuple(axis for axis in axes if isinstance(axis, Var))
    return Kernel(loops, (Store(buffer, tuple(axes), value),)), Load(buffer, tuple(axes), TRUE)


def _combined(op: str, values: Sequence[Expr]) -> Expr:
    return functools.reduce(functools.partial(build.apply, op), values)


def _bits(value: Expr) -> Expr:
    return build.apply("bitcast", build.apply("abs", value), dtype=INT32)


def _weight_range(
    conv: Conv3x3, axes: Sequence[Var], over: Sequence[Var], *, by_half: bool
) -> _WeightRange:
    """For each value of `axes`, compares the taps' maxima along `over`, or along its halves."""
    weight, parts, inner = conv.gemm.b, list[Expr](conv.offsets), list[Expr](over)
    if by_half and over:
        cut = max(over, key=lambda axis: estimate(axis.extent))
        half, step = index.variable(const(2)), index.variable(index.ceildiv(cut.extent, 2))
        position = add(mul(half, build.extent(step)), step)
        weight = substitute_where(weight, {cut: position}, build.inside([position], [cut.extent]))
        parts, inner = [half, *parts], [step if axis is cut else axis for axis in over]
    maxima, kernels = build.reduce("maximum", inner, _bits(weight)), []
    if not conv.gemm.is_prepacked:
        reducing, maxima = _stored([*axes, *parts], maxima)
        kernels.append(reducing)
    # Inverted bits sort in reverse, so one kernel finds the greatest of them and the least.
    end = index.variable(const(2))
    keys = build.apply("where", index.at_least(end, 1), build.apply("not", maxima), maxima)
    combining, ends = _stored([*axes, end], build.reduce("maximum", parts, keys))
    most, inverted = (Load(ends.source, (*axes, const(n)), TRUE) for n in range(2))
    width = build.apply("sub", most, build.apply("not", inverted))
    is_wide = build.cast(build.apply("lt", const(_WIDEST_WEIGHTS, INT32), width), INT32)
    largest = build.apply("bitcast", most, dtype=FLOAT32)
    return _WeightRange([*kernels, combining], largest, build.reduce("maximum", axes, is_wide))


def _clamped(position: Expr, length: Expr) -> Expr:
    return index.minimum(index.maximum(position, ZERO), sub(length, 1))


def _input(conv: Conv3x3, pixel: Mapping[Var, Expr]) -> Expr:
    """The input at a pixel of the padded image. Padding takes the nearest pixel's value."""
    source, moving = source_of(conv.load), {*conv.pixels}
    at: dict[Expr, Expr] = {v: _clamped(pixel[v], add(v.extent, WINDOW - 1)) for v in pixel}
    moved = substitute(conv.load.index, at | dict.fromkeys(conv.offsets, ZERO))
    if conv.load.mask is TRUE:
        return build.load(source, tuple(moved))
    position, others = [], []
    for old, new, length in zip(conv.load.index, moved, source.shape, strict=True):
        position.append(_clamped(new, length) if old.free & moving else new)
        others.append(TRUE if old.free & moving else build.inside([new], [length]))
    return build.load(source, tuple(position), build.all_of(others))


def _cotangent(conv: Conv3x3, pixel: Mapping[Var, Expr]) -> Expr:
    """The other operand of a weight gradient, at the output whose window centres on `pixel`."""
    return substitute([conv.other], {v: _clamped(sub(pixel[v], 1), v.extent) for v in pixel})[0]


def _block_maxima(
    conv: Conv3x3,
    tile: int,
    images: Sequence[Var],
    channels: Sequence[Var],
    element: Callable[[Mapping[Var, Expr]], Expr],
    weight: Expr,
) -> tuple[Kernel, Load]:
    """The bits of the largest weighted magnitude in each block, over all channels."""
    counts = (add(mul(index.ceildiv(v.extent, tile), tile // _BLOCK), 1) for v in conv.pixels)
    blocks = [index.variable(count) for count in counts]
    magnitudes = []
    for steps in ((0, 0), (0, 1), (1, 0), (1, 1)):
        pixel = map(add, (mul(block, _BLOCK) for block in blocks), steps)
        value = element(dict(zip(conv.pixels, pixel, strict=True)))
        value = build.apply("mul", build.apply("mul", value, const(_GROWTH, FLOAT32)), weight)
        magnitudes.append(_bits(value))
    largest = _combined("maximum", magnitudes)
    return _stored([*images, *blocks], build.reduce("maximum", channels, largest))


def _has_uneven_patch(conv: Conv3x3, tile: int, images: Sequence[Var], maxima: Source) -> Expr:
    """One if some tile's patch holds an outlier or is not finite, and otherwise zero."""
    tiles = [index.variable(index.ceildiv(at.extent, tile)) for at in conv.pixels]
    rows, columns = (
        [add(mul(t, tile // _BLOCK), n) for n in range(tile // _BLOCK + 1)] for t in tiles
    )
    patch = [Load(maxima, (*images, row, column), TRUE) for row in rows for column in columns]
    most, least = _combined("maximum", patch), _combined("minimum", patch)
    is_wide = build.apply("lt", const(_WIDEST_RANGE, INT32), build.apply("sub", most, least))
    is_uneven = build.apply("or", is_wide, build.apply("lt", const(_LARGEST, INT32), most))
    return build.reduce("maximum", [*images, *tiles], build.cast(is_uneven, INT32))
