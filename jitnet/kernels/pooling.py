"""Pooling: max, average, Lp and adaptive, and max unpooling."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.creation import full
from jitnet.kernels.subgradients import Tap, absolute_power, first_maxima, root
from jitnet.kernels.utils.axes import ndrange
from jitnet.kernels.utils.windows import (
    Padding,
    PerAxis,
    Window,
    output_sizes,
    per_axis,
    slide,
    spatial_shape,
    taps,
)
from jitnet.lang import Scalar, Value

_FEW_TAPS = 8  # a loop this short is best left at a constant length


@jl.define
def max_pool(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The maximum of each window, ignoring padding. The first of tied maxima gets the gradient."""
    untrimmed = _slide(x, kernel_size, stride, padding, dilation, ceil_mode)
    windows, (least, _) = [*map(_trimmed, untrimmed)], jl.limits(x.dtype)

    def window(n: Scalar, c: Scalar, *out: Scalar) -> Iterator[Tap]:
        for offset, at in taps(windows, out):
            number = jl.ravel(offset, [w.taps for w in windows])
            yield Tap(number, _is_inside(at, x.shape[2:]), jl.load(x, (n, c, *at), other=least))

    return first_maxima((*x.shape[:2], *output_sizes(untrimmed)), window, x.dtype)


@jl.define
def max_pool_with_indices(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    """`max_pool`, and the flat index within its channel of each window's first maximum."""
    windows = _slide(x, kernel_size, stride, padding, dilation, ceil_mode)
    greatest, plane = max_pool(x, kernel_size, stride, padding, dilation, ceil_mode), x.shape[2:]

    def process(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
        def candidate(at: Sequence[Scalar]) -> Scalar:
            element = jl.load(x, (n, c, *at))
            found = (element == greatest[n, c, *out]) | jl.isnan(element)
            found = found & _is_inside(at, plane)
            return jl.where(found, jl.ravel(at, plane), math.prod(plane) - 1)

        return jl.min(candidate(at) for at in _sources(windows, out))

    return greatest, jl.compute(greatest.shape, process)


@jl.define
def avg_pool(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: PerAxis = 1,
) -> Value:
    """The mean of each window. In ceil mode, elements beyond the padding are never counted."""
    windows = _slide(x, kernel_size, stride, padding, dilation, ceil_mode)

    def counted(window: Window, out: Scalar) -> Scalar | int:
        if not count_include_pad:
            return window.taps_within(out, 0, window.length)
        if ceil_mode:
            return window.taps_within(out, -window.before, window.length + window.after)
        return window.taps

    def process(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
        total = jl.sum(jl.load(x, (n, c, *at), other=0) for at in _sources(windows, out))
        return total / jl.maximum(math.prod(map(counted, windows, out)), 1)

    return jl.compute((*x.shape[:2], *output_sizes(windows)), process)


def sum_pool(
    x: Value, kernel_size: PerAxis, stride: PerAxis, padding: Padding, ceil_mode: bool
) -> Value:
    """The sum of each window."""
    windows = _slide(x, kernel_size, stride, padding, 1, ceil_mode)

    def process(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
        return jl.sum(jl.load(x, (n, c, *at), other=0) for at in _sources(windows, out))

    return jl.compute((*x.shape[:2], *output_sizes(windows)), process)


@jl.define
def lp_pool(
    x: Value,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    *,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The p-norm of each window, where p is `norm_type`."""
    if not 0 < norm_type < math.inf:
        raise ArgumentError(f"norm_type must be positive and finite, not {norm_type}")
    windows = _slide(x, kernel_size, stride, padding, dilation, ceil_mode)

    def process(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
        elements = (jl.load(x, (n, c, *at), other=0) for at in _sources(windows, out))
        total = jl.sum(absolute_power(element * 1.0, norm_type) for element in elements)
        return root(total, norm_type)

    return jl.compute((*x.shape[:2], *output_sizes(windows)), process)


@jl.define
def adaptive_avg_pool(x: Value, output_size: PerAxis) -> Value:
    """Means over a grid of `output_size` cells. A size of 1 is global average pooling."""
    shape = _pooled_shape(x, output_size)

    def process(*index: Scalar) -> Scalar:
        _, extents = _cell(x, shape, index)
        return jl.sum(tap.element for tap in _cell_taps(x, shape, *index)) / math.prod(extents)

    return jl.compute(shape, process)


@jl.define
def adaptive_max_pool(x: Value, output_size: PerAxis) -> Value:
    """Maxima over a grid of `output_size` cells. A size of 1 is global max pooling."""
    shape = _pooled_shape(x, output_size)
    return first_maxima(shape, functools.partial(_cell_taps, x, shape), x.dtype)


@jl.define
def max_unpool(x: Value, indices: Value, output_size: Sequence[int]) -> Value:
    """Invert `max_pool_with_indices`: scatter `x` to `indices` in zeros of `output_size`."""
    plane = per_axis("output_size", output_size, len(spatial_shape(x)), least=0)
    if indices.shape != x.shape:
        raise ShapeError(f"indices must have the input's shape {x.shape}, not {indices.shape}")
    zeros = full((*x.shape[:2], math.prod(plane)), 0, x.dtype)
    flat = jl.scatter(zeros, x.shape, lambda *i: ((*i[:2], indices[i]), x[i]), "set")
    return jl.compute((*x.shape[:2], *plane), lambda n, c, *at: flat[n, c, jl.ravel(at, plane)])


def _pooled_shape(x: Value, output_size: PerAxis) -> jl.Shape:
    return (*x.shape[:2], *per_axis("output_size", output_size, len(spatial_shape(x)), least=1))


def _cell(x: Value, shape: jl.Shape, index: Sequence[Scalar]) -> tuple[list[Any], list[Any]]:
    """The start indices and the extents in `x` of the adaptive window for output `index`."""
    axes = list(zip(index, x.shape, shape, strict=True))[2:]
    starts = [i * length // count for i, length, count in axes]
    stops = [((i + 1) * length + count - 1) // count for i, length, count in axes]
    return starts, [stop - start for start, stop in zip(starts, stops, strict=True)]


def _cell_taps(x: Value, shape: jl.Shape, *index: Scalar) -> Iterator[Tap]:
    starts, extents = _cell(x, shape, index)
    for offset in ndrange(extents):
        at = [start + i for start, i in zip(starts, offset, strict=True)]
        yield Tap(jl.ravel(at, x.shape[2:]), True, jl.load(x, (*index[:2], *at)))


def _is_inside(at: Sequence[Scalar], plane: jl.Shape) -> Scalar:
    tests = ((i >= 0) & (i < length) for i, length in zip(at, plane, strict=True))
    return functools.reduce(operator.and_, tests)


def _trimmed(window: Window) -> Window:
    """Drop the taps that never hit the input. In ceil mode a window may far exceed its axis."""
    if not window.ceil_mode or window.taps <= _FEW_TAPS:
        return window
    last = jl.maximum(window.before + window.length - 1, 0) // window.dilation
    count: Any = jl.minimum(last + 1, window.taps)
    return replace(window, taps=count)


def _sources(windows: Sequence[Window], out: Sequence[Scalar]) -> Iterator[tuple[Scalar, ...]]:
    """Reduction domain: the input indices in the windows of output `out`."""
    return (at for _, at in taps([*map(_trimmed, windows)], out))


def _slide(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
) -> list[Window]:
    """Like `slide`, with the stride defaulting to the kernel size."""
    stride = kernel_size if stride is None else stride
    return slide(x, kernel_size, stride, padding, dilation, ceil_mode)
