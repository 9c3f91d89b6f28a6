"""Converters for convolutions and Col2Im, and the translation of ONNX's padding attributes."""

from __future__ import annotations

from collections.abc import Sequence

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.graph.ops.registry import converts
from jitnet.kernels import convolution
from jitnet.kernels.activations import silu
from jitnet.kernels.creation import full
from jitnet.kernels.movement import concatenate, narrow
from jitnet.kernels.utils.precision import widened
from jitnet.kernels.utils.windows import Padding, per_axis, spatial_shape, split_padding
from jitnet.lang import Value

AUTO_PADS: dict[str, Padding] = {
    "NOTSET": 0,
    "VALID": 0,
    "SAME_UPPER": "same",
    "SAME_LOWER": "same_lower",
}


def padding_of(auto_pad: str, pads: Sequence[int] | None) -> Padding:
    """Translate `auto_pad` and `pads`, which lists all the beginnings and then all the ends."""
    if auto_pad != "NOTSET" or not pads:
        return AUTO_PADS[auto_pad]
    if len(pads) % 2:
        raise ArgumentError(f"pads must hold two numbers for each axis, not {pads}")
    rank = len(pads) // 2
    return list(zip(pads[:rank], pads[rank:], strict=True))


@converts("Conv", auto_pad=AUTO_PADS)
def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    check_kernel(w, kernel_shape)
    padding = padding_of(auto_pad, pads)
    return convolution.conv(x, w, b, strides or 1, padding, dilations or 1, group)


@converts("ConvTranspose", auto_pad=AUTO_PADS)
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    check_kernel(w, kernel_shape)
    lengths, padding = spatial_shape(x), padding_of(auto_pad, pads)
    rank = len(lengths)
    stride = per_axis("strides", strides or 1, rank)
    dilation = per_axis("dilations", dilations or 1, rank)
    extra = per_axis("output_padding", output_padding or 0, rank)
    if output_shape or isinstance(padding, str):
        enlarged = [n * s for n, s in zip(lengths, stride, strict=True)]
        wanted = per_axis("output_shape", (output_shape or enlarged)[-rank:], rank)
        kernel = per_axis("the kernel", w.shape[2:], rank)
        axes = zip(lengths, kernel, stride, dilation, extra, wanted, strict=True)
        totals = [(n - 1) * s + (k - 1) * d + 1 + more - out for n, k, s, d, more, out in axes]
        # If the requested output is longer than the full one, it grows at its end.
        padding = [split_padding(t, padding == "same") if t >= 0 else (0, t) for t in totals]
    return convolution.conv_transpose(x, w, b, stride, padding, extra, group, dilation)


@converts("CausalConvWithState", since=27, activation=("none", "silu", "swish"))
def causal_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    if x.ndim != 3 or w.ndim != 3:
        raise ShapeError(f"the input and the weight need three axes, not {x.shape} and {w.shape}")
    (batch, channels, length), history = x.shape, (w.shape[2] - 1) * dilation
    past = full((batch, channels, history), 0, x.dtype) if past is None else past
    if past.shape != (batch, channels, history):
        raise ShapeError(f"the state must be {(batch, channels, history)}, not {past.shape}")
    joined, y = concatenate([past, x], 2), x
    if x.size != 0:
        y = convolution.conv(widened(joined), w, b, dilation=dilation, groups=channels)
    y = y if activation == "none" else silu(y)
    return jl.cast(y, x.dtype), narrow(joined, 2, length, history)


@converts("Col2Im", since=18)
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    window = dilations or 1, padding_of("NOTSET", pads), strides or 1
    return convolution.fold(x, jl.known(image_shape), jl.known(block_shape), *window)


def check_kernel(w: Value, kernel_shape: Sequence[int] | None) -> None:
    """Raise if the `kernel_shape` attribute contradicts the weight."""
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ShapeError(f"kernel_shape is {kernel_shape}, but the weight has the shape {w.shape}")
