"""Describes a GEMM's operands for TMA, which copies boxes of a strided array of up to five axes.

A matrix's box is a range of its rows. A convolution's is a block of pixels, which each tap of the
window shifts. TMA fills what lies outside the array with zeros, and that is the padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.gemm.operands import GemmOperand, GemmOperands
from jitnet.backends.cuda.targets import VECTOR
from jitnet.compiler.analysis.loops import asserts_in
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Source,
    Var,
    const,
    serials,
)
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

_MAX_RANK, _MAX_BOX, _MAX_PACE = 5, 256, 8
_MAX_EXTENT = 2**31  # of an axis of a tensor map
_WIDE_STRIDE = 128  # bytes; at this stride, such an extent would exceed any GPU's memory

FIRST, STEP = (Var(next(serials), const(2**40)) for _ in range(2))
"""In a box's corner: the first index of the tile along M or N, and the step along K."""


class Axis(NamedTuple):
    """An axis of a tensor map."""

    extent: Expr
    stride: Expr
    corner: Expr
    """Where a box starts."""
    pace: int = 1
    """The distance between the elements that a box takes: a convolution's stride."""


class TensorMap(NamedTuple):
    """An operand as TMA sees it, with the unit-stride axis first."""

    source: Source
    start: Expr
    axes: list[Axis]


class TmaGemm(NamedTuple):
    """A GEMM whose operands TMA loads. Its M runs through whole boxes."""

    kernel: Kernel
    operands: GemmOperands
    maps: tuple[TensorMap, TensorMap]
    steps: Expr
    box: tuple[tuple[int, int], ...] = ()
    """For a convolution: the pixels of a box and their pace, along each axis after the first."""


def describe(kernel: Kernel, operands: GemmOperands, m: int, k: int) -> TmaGemm | None:
    """The GEMM in tiles of `m` rows and steps of `k`, if TMA can load both of its operands."""
    _, batch, a, b, _ = operands
    corners: dict[Expr, Expr] = {axis: axis for axis in batch}
    first, second = (_matrix(x, mul(STEP, k), corners) for x in (a, b))
    if first and second:
        return TmaGemm(kernel, operands, (first, second), index.ceildiv(coalescing.vectors(a.k), k))
    return None if a.transposed or asserts_in(kernel) else _convolution(kernel, operands, m, k)


def _flat_stride(offset: Expr, loops: Sequence[Var]) -> Expr | None:
    """The stride of `offset` along `loops` taken as one flat index, or None if not affine."""
    step = polynomials.stride(offset, loops[-1]) if loops else None
    if step is None or not step.is_size:
        return None
    strides = index.strides([var.extent for var in loops])
    pairs = zip(loops, strides, strict=True)
    return step if all(polynomials.stride(offset, v) is mul(n, step) for v, n in pairs) else None


def _matrix(operand: GemmOperand, along_k: Expr, outer: dict[Expr, Expr]) -> TensorMap | None:
    """The map of an unmasked affine load. `outer` gives the corner along its other loops."""
    load, mn, k, transposed, _ = operand
    if not isinstance(load, Load) or load.mask is not TRUE or load.index[0].reads:
        return None
    [offset], nests = load.index, [(k, along_k), (mn, FIRST)][:: -1 if transposed else 1]
    nests += [([x], at) for x, at in outer.items() if isinstance(x, Var) and x in offset.free]
    axes = [
        Axis(coalescing.vectors(loops), stride, corner)
        for loops, corner in nests
        if (stride := _flat_stride(offset, loops))
    ]
    [start] = substitute([offset], {var: ZERO for loops, _ in nests for var in loops})
    return _checked(load, start, axes) if len(axes) == len(nests) else None


def _checked(load: Load, start: Expr, axes: list[Axis]) -> TensorMap | None:
    """The map, if it is within the hardware's limits and aligned to 16 bytes."""
    size, strides = load.dtype.itemsize, [axis.stride for axis in axes]
    for extent, stride, *_ in axes:
        (low, high), least = intervals.interval(extent), intervals.interval(stride)[0]
        if min(low, least) < 1 or (high >= _MAX_EXTENT and least * size < _WIDE_STRIDE):
            return None
    is_aligned = all(index.is_multiple(x, VECTOR // size) for x in (start, *strides[1:]))
    is_valid = is_aligned and len(axes) <= _MAX_RANK and strides[0] is ONE
    return TensorMap(load.source, start, axes) if is_valid else None


def _convolution(kernel: Kernel, operands: GemmOperands, m: int, k: int) -> TmaGemm | None:
    """An implicit GEMM, whose K is the taps of a window and then the channels."""
    result, batch, a, b, _ = operands
    *taps, channel = a.k
    if not (a.mn and all(isinstance(x.extent, Const) for x in (*a.mn[1:], *a.k, *batch))):
        return None
    shape = [*(tap.extent for tap in taps), index.ceildiv(channel.extent, k)]
    *digits, chunk = index.unravel(STEP, shape)
    corners = dict[Expr, Expr](zip((*taps, *batch), (*digits, *batch), strict=True))
    if b.packed:  # its K is one flat index
        flat = index.offset(a.k, index.strides([var.extent for var in a.k]))
        b = b._replace(value=substitute([b.value], {b.k[0]: flat})[0])
    weights = _matrix(b._replace(k=[channel]), mul(chunk, k), corners)
    if not (weights and (image := _image(a, [*taps, *batch]))):
        return None
    paces = [axis.pace for axis in image.axes[1 : 1 + len(a.mn)]]
    if not (sides := _box(a.mn[::-1], paces, m)):
        return None
    coarse, fine = list[Expr](), list[Expr]()
    for var, side in zip(a.mn, sides[::-1], strict=True):
        coarse.append(index.variable(index.ceildiv(var.extent, side)))
        fine.append(index.variable(const(side)))
    boxes = index.unravel(index.floordiv(FIRST, const(m)), list(map(build.extent, coarse)))
    corners |= {
        channel: mul(chunk, k),
        **dict(zip(a.mn, map(mul, boxes, sides[::-1]), strict=True)),
    }
    axes = [x._replace(corner=substitute([x.corner], corners)[0]) for x in image.axes]
    kernel, result = _in_boxes(
        kernel, result, a.mn, [*map(add, map(mul, coarse, sides[::-1]), fine)]
    )
    rows = [var for var in (*coarse, *fine) if isinstance(var, Var)]
    operands = operands._replace(result=result, a=a._replace(mn=rows))
    box = tuple(zip(sides, paces, strict=True))
    return TmaGemm(kernel, operands, (image._replace(axes=axes), weights), mul(*shape), box)


def _in_boxes(
    kernel: Kernel, result: Expr, pixel: Sequence[Var], position: Sequence[Expr]
) -> tuple[Kernel, Expr]:
    """`kernel` and its sum at `position`. Past an edge, it loads the edge and stores nothing."""
    extents = [var.extent for var in pixel]
    clamped = (index.minimum(i, sub(n, 1)) for i, n in zip(position, extents, strict=True))
    result, *roots = substitute([result, *kernel.roots], dict(zip(pixel, clamped, strict=True)))
    kernel, is_inside = kernel.with_roots(roots), build.inside(position, extents)
    stores = (replace(x, mask=build.all_of([x.mask, is_inside])) for x in kernel.stores)
    return replace(kernel, stores=tuple(stores)), result


def _box(loops: Sequence[Var], paces: Sequence[int], m: int) -> tuple[int, ...] | None:
    """The sides of the box of `m` pixels that covers `loops` most tightly, widest first."""
    divisors = [n for n in range(m, 0, -1) if m % n == 0]
    lengths = [estimate(var.extent, symbol=1) for var in loops]
    choices = ([n for n in divisors if n * pace <= _MAX_BOX] for pace in paces)
    return min(
        (sides for sides in itertools.product(*choices) if math.prod(sides) == m),
        key=lambda sides: math.prod(-(-n // side) for n, side in zip(lengths, sides, strict=True)),
        default=None,
    )


def _image(operand: GemmOperand, outer: Sequence[Var]) -> TensorMap | None:
    """The map of a load whose mask only pads. Its corners are in terms of the operand's loops."""
    load, pixel, (*_, channel), *_ = operand
    if not isinstance(load, Load) or any(part.reads for part in load.args):
        return None
    [offset], loops = load.index, [channel, *reversed(pixel), *outer]
    strides = {var: polynomials.stride(offset, var) for var in loops}
    conditions = [x for x in build.conjuncts(load.mask) if x is not TRUE]
    if not all(isinstance(x, Const) for x in strides.values()) or channel in load.mask.free:
        return None
    axes, left = list[Axis](), offset
    for var in loops:
        if var not in left.free:
            if var in outer:
                continue
            return None
        own = [x for x in conditions if var in x.free]
        if not (
            axis := _window(var, left, own, outer) if own else _unmasked(var, left, outer, load)
        ):
            return None
        conditions = [x for x in conditions if x not in own]
        axes.append(axis)
        if (left := sub(left, mul(axis.corner, axis.stride))).free & axis.corner.free:
            return None
    return None if conditions or not left.free.isdisjoint(loops) else _checked(load, left, axes)


def _unmasked(var: Var, offset: Expr, outer: Sequence[Var], load: Load) -> Axis | None:
    """The axis along `var`. It takes in the taps whose strides are multiples of its own."""
    stride, position = polynomials.stride(offset, var), add(var)
    assert isinstance(stride, Const)
    for tap in (x for x in outer if x is not var and x not in load.mask.free and stride.value > 1):
        step = polynomials.stride(offset, tap)
        if isinstance(step, Const) and step.value > 0 and step.value % stride.value == 0:
            position = add(position, mul(tap, step.value // stride.value))
    last = intervals.symbolic_bound(position, upper=True)
    return None if last is None else Axis(add(last, 1), stride, position)


def _window(var: Var, offset: Expr, conditions: Sequence[Expr], taps: Sequence[Var]) -> Axis | None:
    """The axis along `var`, if `conditions` bound one position that `var` and some taps make."""
    gaps = [x.args[0] for x in conditions if isinstance(x, Apply) and x.op == "nonnegative"]
    slope = polynomials.stride(gaps[0], var) if len(gaps) == len(conditions) else None
    if not (isinstance(slope, Const) and 0 < abs(slope.value) <= _MAX_PACE):
        return None
    position, pace = mul(gaps[0], 1 if slope.value > 0 else -1), abs(int(slope.value))
    low, high = intervals.interval(position)
    for gap in gaps:
        match sub(gap, position), add(gap, position):
            case Const(value=shift), _:
                low = max(low, -shift)
            case _, Const(value=limit):
                high = min(high, limit)
            case _:
                return None
    stride, uneven = polynomials.divide(polynomials.stride(offset, var) or ZERO, const(pace))
    if uneven is not ZERO or not position.free <= {var, *taps} or not math.isfinite(high - low):
        return None
    return Axis(const(int(high - low) + 1), stride, sub(position, int(low)), pace)
