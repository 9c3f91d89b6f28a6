"""Reading images at fractional places that data decides: grids, and deformed windows."""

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
"""The samples along one axis that make up a reading, each with its weight."""

_MARGIN = 3  # this far outside an axis, no filter reaches into it


def taps_around(place: Scalar, mode: str = "linear") -> Taps:
    """The samples that `mode` reads for `place`. The nearest of two is the even one."""
    if mode == "nearest":
        return [(jl.cast(jl.round(place), "int64"), 1)]
    first, fraction = jl.cast(jl.floor(place), "int64"), place - jl.floor(place)
    if mode == "linear":
        return [(first, 1 - fraction), (first + 1, fraction)]
    near, far = Sampler(mode).near, Sampler(mode).far
    weights = far(1 + fraction), near(fraction), near(1 - fraction), far(2 - fraction)
    return [(first + step, weight) for step, weight in enumerate(weights, -1)]


def shares(x: Value, n: Scalar, c: Scalar, axes: Sequence[Taps]) -> Iterator[Scalar]:
    """The terms of a reading of one channel, in which all that lies outside is zero."""
    for corner in itertools.product(*axes):
        position, weights = zip(*corner, strict=True)
        yield functools.reduce(operator.mul, weights) * jl.load(x, (n, c, *position), other=0)


def _near(place: Scalar, length: int) -> Scalar:
    """`place`, or one that reads the same and is sure to fit an integer."""
    return jl.clip(place, -_MARGIN, length + _MARGIN)


def _mirrored(i: Scalar, length: int, align_corners: bool) -> Scalar:
    """`i` folded back at the centres of the end samples, or else at their outer edges."""
    repeats = int(not align_corners)
    period = jl.maximum(2 * (length - 1 + repeats), 1)
    return jl.minimum(i % period, period - repeats - i % period)


def _reflected(place: Scalar, length: int, align_corners: bool) -> Scalar:
    """What `_mirrored` is for a sample, for a place between samples."""
    edge, span = (0, jl.maximum(length - 1, 1)) if align_corners else (-0.5, length)
    offset = abs(place - edge) % (2 * span)
    return edge + jl.where(offset < span, offset, 2 * span - offset)


BORDERS: dict[str, Callable[[Scalar, int, bool], Scalar]] = {
    "zeros": lambda i, length, _: i,
    "border": lambda i, length, _: jl.clip(i, 0, length - 1),
    "reflection": _mirrored,
}
"""Which sample stands for the one at `i`, which may lie outside."""


@jl.define
def grid_sample(
    x: Value,
    grid: Value,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Value:
    """`x` read at the points of a `grid` of shape (batch, *places, axes).

    A point lists its coordinates from the last axis to the first, each from -1 to 1: the centres
    of the end samples if `align_corners`, and otherwise their outer edges.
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

    def place_of(unit: Scalar, length: int) -> Scalar:
        return (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2

    def along(place: Scalar, length: int) -> Taps:
        taps = taps_around(place if padding_mode == "reflection" else _near(place, length), mode)
        return [(BORDERS[padding_mode](i, length, align_corners), weight) for i, weight in taps]

    def folded(place: Scalar, length: int) -> Scalar:
        """A place within the axis that reads the same. At the ends it has no slope."""
        place = _reflected(place, length, align_corners) if padding_mode == "reflection" else place
        return jl.clip(place, 0, length - 1)

    def process(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        def reading(point: Iterable[Scalar]) -> Scalar:
            terms = shares(source, n, c, list(map(along, point, lengths)))
            return functools.reduce(operator.add, terms)

        units = (points[n, *at, axis] for axis in reversed(range(len(lengths))))
        point = list(map(place_of, units, lengths))
        if mode != "linear" or padding_mode == "zeros":
            return reading(point)
        # At a sample the slope is one-sided. PyTorch picks the side after folding.
        return jl.straight_through(reading(point), reading(map(folded, point, lengths)))

    return jl.compute((*x.shape[:2], *grid.shape[1:-1]), process, x.dtype)


@jl.define
def affine_grid(theta: Value, size: Sequence[int], align_corners: bool = False) -> Value:
    """The grid with which `grid_sample` applies the maps `theta`, for a result of shape `size`."""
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
    """A `conv` in which each tap of each window is moved by `offset`, and scaled by `mask`.

    The channels of `mask` run over (offset groups, taps), and those of `offset` over (offset
    groups, taps, axes). Their spatial shape is the result's.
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
        usual = (
            w.position(i, k) for w, i, k in zip(windows, at, jl.unravel(t, kernel), strict=True)
        )
        moved = (i + offset[n, slot * rank + axis, *at] for axis, i in enumerate(usual))
        axes = [taps_around(place) for place in map(_near, moved, lengths)]
        reading = functools.reduce(operator.add, shares(source, n, c, axes))
        return reading if mask is None else reading * mask[n, slot, *at]

    # With the taps laid out as channels, what is left is a convolution of one tap.
    columns = jl.compute((batch, channels, count, *shape), column, x.dtype)
    flat = reshape(weight, (filters, depth * count, *[1] * rank))
    return conv(reshape(columns, (batch, channels * count, *shape)), flat, bias, groups=groups)
