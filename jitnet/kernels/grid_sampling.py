"""Image sampling at data-dependent coordinates: grid sampling and deformable convolution."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.convolution import check_weight, conv
from jitnet.kernels.movement import reshape
from jitnet.kernels.resampling import RADII, Sampler
from jitnet.kernels.utils.axes import as_shape
from jitnet.kernels.utils.precision import widened
from jitnet.kernels.utils.windows import Padding, PerAxis, output_sizes, slide, spatial_shape
from jitnet.lang import Scalar, Value

Taps: TypeAlias = list[tuple[Scalar, Any]]
"""The interpolation taps along one axis, as (index, weight) pairs."""

_MARGIN = 3  # this far outside an axis, no filter reaches into it


def taps_around(coord: Scalar, mode: str = "linear") -> Taps:
    """The interpolation taps of `mode` at `coord`. "nearest" rounds ties to even."""
    if mode == "nearest":
        return [(jl.cast(jl.round(coord), "int64"), 1)]
    first, fraction = jl.cast(jl.floor(coord), "int64"), coord - jl.floor(coord)
    if mode == "linear":
        return [(first, 1 - fraction), (first + 1, fraction)]
    near, far = Sampler(mode).near, Sampler(mode).far
    weights = far(1 + fraction), near(fraction), near(1 - fraction), far(2 - fraction)
    return [(first + step, weight) for step, weight in enumerate(weights, -1)]


def weighted_taps(x: Value, n: Scalar, c: Scalar, axes: Sequence[Taps]) -> Iterator[Scalar]:
    """The terms `weight * pixel` that interpolate one channel, with zeros outside the image."""
    for corner in itertools.product(*axes):
        position, weights = zip(*corner, strict=True)
        yield functools.reduce(operator.mul, weights) * jl.load(x, (n, c, *position), other=0)


def _clamped(coord: Scalar, length: int) -> Scalar:
    """Clamp `coord` so that it fits an integer, without changing the sampled value."""
    return jl.clip(coord, -_MARGIN, length + _MARGIN)


def _mirrored(i: Scalar, length: int, align_corners: bool) -> Scalar:
    """Reflect index `i` about the centres of the end pixels, or else about their outer edges."""
    repeats = int(not align_corners)
    period = jl.maximum(2 * (length - 1 + repeats), 1)
    return jl.minimum(i % period, period - repeats - i % period)


def _reflected(coord: Scalar, length: int, align_corners: bool) -> Scalar:
    """Like `_mirrored`, for a fractional coordinate."""
    edge, span = (0, jl.maximum(length - 1, 1)) if align_corners else (-0.5, length)
    offset = abs(coord - edge) % (2 * span)
    return edge + jl.where(offset < span, offset, 2 * span - offset)


BORDERS: dict[str, Callable[[Scalar, int, bool], Scalar]] = {
    "zeros": lambda i, length, _: i,
    "border": lambda i, length, _: jl.clip(i, 0, length - 1),
    "reflection": _mirrored,
}
"""For each padding mode, maps a possibly out-of-range index to the index to read."""


@jl.define
def grid_sample(
    x: Value,
    grid: Value,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Value:
    """Sample `x` at the points of a `grid` of shape (batch, *output sizes, spatial axes).

    A point lists its coordinates from the last axis to the first, each from -1 to 1: the centres of
    the end pixels if `align_corners`, and otherwise their outer edges.
    """
    lengths = spatial_shape(x)
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], len(lengths)):
        raise ShapeError(
            f"an input {x.shape} needs a grid of {x.ndim} axes that starts with {x.shape[0]} "
            f"and ends with {len(lengths)}, not {grid.shape}"
        )
    for name, choice, table in (("mode", mode, RADII), ("padding_mode", padding_mode, BORDERS)):
        if choice not in table:
            raise ArgumentError(f"{name} must be one of {', '.join(table)}, not {choice!r}")
    source, points = x if mode == "nearest" else widened(x), widened(grid)

    def to_pixels(unit: Scalar, length: int) -> Scalar:
        return (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2

    def along(coord: Scalar, length: int) -> Taps:
        taps = taps_around(coord if padding_mode == "reflection" else _clamped(coord, length), mode)
        return [(BORDERS[padding_mode](i, length, align_corners), weight) for i, weight in taps]

    def folded(coord: Scalar, length: int) -> Scalar:
        """The equivalent coordinate inside the axis. Its derivative is zero at the ends."""
        coord = _reflected(coord, length, align_corners) if padding_mode == "reflection" else coord
        return jl.clip(coord, 0, length - 1)

    def process(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        def sample(point: Iterable[Scalar]) -> Scalar:
            terms = weighted_taps(source, n, c, list(map(along, point, lengths)))
            return functools.reduce(operator.add, terms)

        units = (points[n, *at, axis] for axis in reversed(range(len(lengths))))
        point = list(map(to_pixels, units, lengths))
        if mode != "linear" or padding_mode == "zeros":
            return sample(point)
        # At a pixel centre the derivative is one-sided. PyTorch picks the side after folding.
        return jl.straight_through(sample(point), sample(map(folded, point, lengths)))

    return jl.compute((*x.shape[:2], *grid.shape[1:-1]), process, x.dtype)


@jl.define
def affine_grid(theta: Value, size: Sequence[int], align_corners: bool = False) -> Value:
    """The `grid_sample` grid that applies the affine matrices `theta`, for an output of `size`."""
    size = as_shape(size)
    lengths, rank = size[2:], len(size) - 2
    if rank < 1 or theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(
            "a size (batch, channels, *axes) needs maps of shape (batch, axes, axes + 1), "
            f"but they are {size} and {theta.shape}"
        )
    maps = widened(theta)

    def unit(i: Scalar, length: int) -> Scalar:
        if align_corners:
            return jl.cast(2 * i, maps.dtype) / jl.maximum(length - 1, 1) - 1
        return jl.cast(2 * i + 1, maps.dtype) / length - 1

    def process(n: Scalar, *index: Scalar) -> Scalar:
        *at, row = index
        point = [*map(unit, reversed(at), reversed(lengths)), 1]
        return functools.reduce(operator.add, (maps[n, row, k] * u for k, u in enumerate(point)))

    return jl.compute((size[0], *lengths, rank), process, theta.dtype)


@jl.define
def deform_conv(
    x: Value,
    offset: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    offset_groups: int = 1,
) -> Value:
    """Deformable convolution: each kernel tap is displaced by `offset` and scaled by `mask`.

    The channels of `mask` run over (offset groups, taps), and those of `offset` over (offset
    groups, taps, axes). Both have the output's spatial shape.
    """
    check_weight(x, weight, bias, groups)
    (batch, channels, *lengths), (filters, depth, *kernel) = x.shape, weight.shape
    windows, rank = slide(x, kernel, stride, padding, dilation), len(kernel)
    count, shape, source = math.prod(kernel), output_sizes(windows), widened(x)
    if offset_groups < 1 or channels % offset_groups != 0:
        raise ArgumentError(f"offset_groups must divide {channels} channels, not {offset_groups}")
    for name, given, width in (("offset", offset, rank), ("mask", mask, 1)):
        wanted = (batch, offset_groups * count * width, *shape)
        if given is not None and given.shape != wanted:
            raise ShapeError(f"the {name} must have the shape {wanted}, not {given.shape}")

    def column(n: Scalar, c: Scalar, t: Scalar, *at: Scalar) -> Scalar:
        slot = c // (channels // offset_groups) * count + t
        tap = jl.unravel(t, kernel)
        usual = (w.position(i, k) for w, i, k in zip(windows, at, tap, strict=True))
        moved = (i + offset[n, slot * rank + axis, *at] for axis, i in enumerate(usual))
        axes = [taps_around(coord) for coord in map(_clamped, moved, lengths)]
        sample = functools.reduce(operator.add, weighted_taps(source, n, c, axes))
        return sample if mask is None else sample * mask[n, slot, *at]

    # im2col: with the taps laid out as channels, a 1 x 1 convolution remains.
    columns = jl.compute((batch, channels, count, *shape), column, x.dtype)
    flat = reshape(weight, (filters, depth * count, *[1] * rank))
    return conv(reshape(columns, (batch, channels * count, *shape)), flat, bias, groups=groups)
