"""Convolution, transposed convolution and fold (col2im), over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.creation import full
from jitnet.kernels.movement import pad, reshape
from jitnet.kernels.utils.axes import ndrange
from jitnet.kernels.utils.precision import widened
from jitnet.kernels.utils.windows import (
    Padding,
    PerAxis,
    Window,
    output_sizes,
    padding_pairs,
    per_axis,
    slide,
    spatial_shape,
    taps,
)
from jitnet.lang import Scalar, Value


@jl.define
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Cross-correlate `x` with a `weight` of shape (filters, channels / groups, *kernel)."""
    check_weight(x, weight, bias, groups)
    filters, depth, *kernel = weight.shape
    windows = slide(x, kernel, stride, padding, dilation)

    def process(n: Scalar, f: Scalar, *out: Scalar) -> Scalar:
        first = f // (filters // groups) * depth if groups > 1 else 0
        total = jl.sum(
            jl.load(x, (n, first + c, *position), other=0) * weight[f, c, *tap]
            for c in jl.range(depth)
            for tap, position in taps(windows, out)
        )
        return total if bias is None else total + bias[f]

    return jl.compute((x.shape[0], filters, *output_sizes(windows)), process)


@jl.define
def padded_conv(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    mode: str,
) -> Value:
    """`conv`, whose padding is taken from `x` by one of the modes of `pad`."""
    check_weight(x, weight, bias, groups)
    widths = [(w.before, w.after) for w in slide(x, weight.shape[2:], stride, padding, dilation)]
    return conv(pad(x, [(0, 0), (0, 0), *widths], mode), weight, bias, stride, 0, dilation, groups)


@jl.define
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Value:
    """Transposed convolution, with a `weight` of shape (channels, filters / groups, *kernel)."""
    check_weight(x, weight, bias, groups, transposed=True)
    channels, width, *kernel = weight.shape
    depth, rank = channels // groups, len(kernel)
    settings = zip(
        spatial_shape(x),
        kernel,
        map(int, per_axis("stride", stride, rank, least=1)),
        map(int, per_axis("dilation", dilation, rank, least=1)),
        padding_pairs(padding, rank),
        per_axis("output_padding", output_padding, rank, least=0),
        strict=True,
    )
    axes = [
        _Axis((n - 1) * s + (k - 1) * d + 1 + extra - before - after, k, s, d, before)
        for n, k, s, d, (before, after), extra in settings
    ]
    if any(axis.length < 0 for axis in axes):
        raise ShapeError(f"padding {padding} removes more than the whole result for {x.shape}")

    def process(n: Scalar, f: Scalar, *out: Scalar) -> Scalar:
        group, member = divmod(f, width) if groups > 1 else (0, f)
        first = group * depth
        total = jl.sum(
            jl.load(x, (n, first + c, *position)) * jl.load(weight, (first + c, member, *tap))
            for c in jl.range(depth)
            for tap, position in _sources(axes, out)
        )
        total = _where_reached(total, axes, out)
        if jl.is_float(total.dtype) and any(axis.stride > 1 for axis in axes):
            surrogate = jl.cast(scattered(total.dtype)[n, f, *out], total.dtype)
            total = jl.straight_through(total, surrogate)
        return total if bias is None else total + bias[f]

    def update(n: Scalar, f: Scalar, *at: Scalar) -> tuple[Any, ...]:
        group, member = divmod(f, width) if groups > 1 else (0, f)
        position, tap, first = at[:rank], at[rank:], group * depth
        out = [*map(_Axis.position, axes, position, tap)]
        total = jl.sum(
            x[n, first + c, *position] * weight[first + c, member, *tap] for c in jl.range(depth)
        )
        inside = jl.all((o >= 0) & (o < axis.length) for axis, o in zip(axes, out, strict=True))
        return (n, f, *out), total, inside

    def scattered(dtype: jl.DType) -> Value:
        """The same sums in a form with no phases, whose VJPs are those of a plain convolution."""
        zeros = widened(full(shape, 0, dtype))
        return jl.scatter(zeros, (*shape[:2], *x.shape[2:], *kernel), update)

    shape = (x.shape[0], width * groups, *(axis.length for axis in axes))
    return jl.compute(shape, process)


@jl.define
def fold(
    x: Value,
    output_size: Sequence[int],
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: Padding = 0,
    stride: PerAxis = 1,
) -> Value:
    """col2im: sum sliding windows of shape (batch, channels * kernel, windows) into images."""
    windows = slide(full((1, 1, *output_size), 0), kernel_size, stride, padding, dilation)
    kernel, counts = [window.taps for window in windows], output_sizes(windows)
    if x.ndim != 3 or x.shape[1] % math.prod(kernel) != 0 or x.shape[2] != math.prod(counts):
        raise ShapeError(
            f"windows {kernel} at {counts} positions need the shape "
            f"(batch, channels * {math.prod(kernel)}, {math.prod(counts)}), not {x.shape}"
        )
    lead = x.shape[0], x.shape[1] // math.prod(kernel)
    blocks = reshape(x, (*lead, *kernel, *counts))
    axes = [_Axis(w.length, w.taps, int(w.stride), int(w.dilation), w.before) for w in windows]

    def process(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
        total = jl.sum(jl.load(blocks, (n, c, *tap, *at)) for tap, at in _sources(axes, out))
        return _where_reached(total, axes, out)

    return jl.compute((*lead, *output_size), process, x.dtype)


class _Axis(Window):
    """One axis of a transposed convolution: input i adds to `i * stride + tap * dilation - before`.

    This is the forward window, inverted, so `length` is that of the output. Only every `period`-th
    tap can reach a given output, and its phase `o % stride` says which.
    """

    @property
    def common(self) -> int:
        return math.gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self.common

    @property
    def steps(self) -> int:
        return (self.taps + self.period - 1) // self.period

    def source(self, o: Scalar, step: Scalar) -> tuple[Scalar, Scalar]:
        """The input index and the kernel offset of term number `step` of output `o`."""
        phase, hop = o % self.stride + self.before, self.dilation // self.common
        first_tap = phase // self.common * pow(hop, -1, self.period) % self.period
        if hop > 1:
            phase -= first_tap * self.dilation
        return o // self.stride + phase // self.stride - step * hop, first_tap + step * self.period


def _sources(
    axes: Sequence[_Axis], out: Sequence[Scalar]
) -> Iterator[tuple[tuple[Scalar, ...], tuple[Scalar, ...]]]:
    """Reduction domain: each kernel offset that contributes to `out`, with its input index."""
    for steps in ndrange([axis.steps for axis in axes]):
        position, tap = zip(*map(_Axis.source, axes, out, steps), strict=True)
        yield tap, position


def _where_reached(total: Scalar, axes: Sequence[_Axis], out: Sequence[Scalar]) -> Scalar:
    """Zero the outputs that receive no input, as where stride and dilation share a divisor."""
    for axis, o in zip(axes, out, strict=True):
        total = jl.where((o + axis.before) % axis.common == 0, total, 0)
    return total


def check_weight(
    x: Value, weight: Value, bias: Value | None, groups: int, transposed: bool = False
) -> None:
    """Raise unless the shapes of `weight` and `bias` match `x` and `groups`."""
    if len(spatial_shape(x)) != weight.ndim - 2:
        raise ShapeError(f"an input {x.shape} needs a weight of {x.ndim} axes, not {weight.shape}")
    if groups < 1 or weight.shape[0] % groups != 0:
        raise ArgumentError(f"groups must divide axis 0 of the weight {weight.shape}, not {groups}")
    leading, grouped = weight.shape[0], weight.shape[1] * groups
    channels, filters = (leading, grouped) if transposed else (grouped, leading)
    if x.shape[1] != channels:
        raise ShapeError(
            f"a weight {weight.shape} with groups={groups} takes {channels} channels, "
            f"but the input {x.shape} has {x.shape[1]}"
        )
    if bias is not None and bias.shape != (filters,):
        raise ShapeError(f"{filters} filters need a bias of shape ({filters},), not {bias.shape}")
