"""Converters for windowed and global pooling, and MaxUnpool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.graph.ops.convolution import AUTO_PADS, padding_of
from jitnet.graph.ops.registry import converts, forwards_to
from jitnet.kernels import pooling
from jitnet.kernels.movement import reshape
from jitnet.kernels.utils.windows import padding_pairs, per_axis, spatial_shape
from jitnet.lang import Scalar, Value


def _window(
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Translate the attributes of a pooling window to the op library's keywords."""
    return {
        "kernel_size": kernel_shape,
        "stride": strides or 1,
        "padding": padding_of(auto_pad, pads),
        "dilation": dilations or 1,
        "ceil_mode": bool(ceil_mode),
    }


@converts("MaxPool", auto_pad=AUTO_PADS, storage_order=(0, 1))
@forwards_to(_window)
def max_pool(
    x: Value, *, storage_order: int = 0, outputs: int = 1, **window: Any
) -> Value | tuple[Value, Value]:
    if outputs == 1:
        return pooling.max_pool(x, **_window(**window))
    (y, within), plane = pooling.max_pool_with_indices(x, **_window(**window)), x.shape[2:]

    def flat_index(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
        position = within[n, c, *out]
        if storage_order:
            position = jl.ravel(jl.unravel(position, plane)[::-1], plane[::-1])
        return (n * x.shape[1] + c) * math.prod(plane) + position

    return y, jl.compute(y.shape, flat_index)


@converts("AveragePool", auto_pad=AUTO_PADS)
@forwards_to(_window)
def average_pool(x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    return pooling.avg_pool(x, count_include_pad=bool(count_include_pad), **_window(**window))


@converts("LpPool", since=2, auto_pad=AUTO_PADS)
@forwards_to(_window)
def lp_pool(x: Value, *, p: int = 2, **window: Any) -> Value:
    return pooling.lp_pool(x, p, **_window(**window))


@converts("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return pooling.adaptive_max_pool(x, 1)


@converts("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return pooling.adaptive_avg_pool(x, 1)


@converts("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return pooling.lp_pool(x, p, spatial_shape(x), stride=1)


@converts("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    rank = len(spatial_shape(x))
    axes = zip(
        spatial_shape(x),
        per_axis("kernel_shape", kernel_shape, rank),
        per_axis("strides", strides or 1, rank),
        padding_pairs(padding_of("NOTSET", pads), rank),
        strict=True,
    )
    plane = [(n - 1) * stride + taps - sum(pair) for n, taps, stride, pair in axes]
    shape = [*x.shape[:2], *plane] if output_shape is None else jl.known(output_shape)
    # ONNX's indices are flat in the whole output, so treat that as one channel.
    flat, positions = reshape(x, (1, 1, x.size)), reshape(indices, (1, 1, indices.size))
    return reshape(pooling.max_unpool(flat, positions, [math.prod(shape)]), shape)
