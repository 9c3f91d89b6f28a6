"""The layers of networks that ONNX has a node for. Runtimes have most only in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, is_float
from jitnet.compiler.ir.expr import const
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.polynomials import product
from jitnet.graph.exporting.builder import Wire
from jitnet.graph.exporting.fields import Rule, Writer, are_plain, node_of
from jitnet.kernels import activations, convolution, normalization, pooling, resampling
from jitnet.kernels.resampling import AxisResize, Sampler
from jitnet.kernels.utils.axes import Axes, always_equal, as_shape, normalize_axes
from jitnet.kernels.utils.windows import Window, padding_pairs, per_axis, slide
from jitnet.lang import Value

_SMOOTH_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
"""The ways to place samples at which Resize interpolates as the library does."""


def _in_float32(rule: Rule) -> Rule:
    """`rule`, for calls whose operands are all float32 or halves."""

    def guarded(writer: Writer, **arguments: Any) -> Any:
        dtypes = [x.dtype for x in arguments.values() if isinstance(x, Value)]
        fits = all(is_float(dtype) and dtype.itemsize <= 4 for dtype in dtypes)
        return rule(writer, **arguments) if fits and isinstance(arguments["x"], Value) else None

    return guarded


def _node(writer: Writer, op: str, *inputs: Value | Wire | None, **attributes: Any) -> Wire:
    wires = (writer[x].cast(FLOAT32) if isinstance(x, Value) else x for x in inputs)
    return writer.graph.node(op, *wires, **attributes)


def _sliding(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [w.taps for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
    }


def _conv(
    writer: Writer, x: Value, weight: Value, bias: Value | None, groups: int, **sliding: Any
) -> Wire | None:
    windows = slide(x, weight.shape[2:], **sliding)
    settings = _sliding(windows)
    if not are_plain(groups, *(number for row in settings.values() for number in row)):
        return None
    before, after = [w.before for w in windows], [w.after for w in windows]
    if are_plain(*before, *after) and min(before + after) >= 0:
        return _node(writer, "Conv", x, weight, bias, group=groups, pads=before + after, **settings)
    padded = _node(writer, "Pad", x, writer.vector([0, 0, *before, 0, 0, *after]))
    return _node(writer, "Conv", padded, weight, bias, group=groups, **settings)


def _conv_transpose(
    writer: Writer, x: Value, weight: Value, bias: Value | None, groups: int, **given: Any
) -> Wire | None:
    rank = x.ndim - 2
    before, after = zip(*padding_pairs(given["padding"], rank), strict=True)
    strides, dilations, extra = (
        per_axis(name, given[name], rank) for name in ("stride", "dilation", "output_padding")
    )
    if not are_plain(groups, *weight.shape, *before, *after, *strides, *dilations, *extra):
        return None
    if min(before + after) < 0 or any(e >= s for e, s in zip(extra, strides, strict=True)):
        return None
    settings = {"strides": strides, "dilations": dilations, "output_padding": extra}
    pads = before + after
    return _node(writer, "ConvTranspose", x, weight, bias, group=groups, pads=pads, **settings)


def _pool(
    op: str, writer: Writer, x: Value, count_include_pad: bool | None = None, **sliding: Any
) -> Wire | None:
    """Ceil mode becomes more padding, on which runtimes agree."""
    stride = sliding["kernel_size"] if sliding["stride"] is None else sliding["stride"]
    windows = slide(x, **sliding | {"stride": stride})
    if not all(are_plain(w.taps, w.stride, w.dilation, w.before, w.after) for w in windows):
        return None
    after = [min(w.after + w.stride - 1, w.span - 1) if w.ceil_mode else w.after for w in windows]
    pads = [w.before for w in windows] + after
    counts_padding = count_include_pad and any(w.before or w.after for w in windows)
    if len(windows) > 3 or (counts_padding and sliding["ceil_mode"]):
        return None
    if not all(0 <= pad < w.taps for pad, w in zip(pads, windows * 2, strict=True)):
        return None
    counting = {"count_include_pad": 1} if counts_padding else {}
    return _node(writer, op, x, pads=pads, **_sliding(windows), **counting)


def _global_pool(op: str, writer: Writer, x: Value, output_size: Any) -> Wire | None:
    cells = per_axis("output_size", output_size, x.ndim - 2)
    return _node(writer, op, x) if all(always_equal(n, 1) for n in cells) else None


def _or_filled(
    writer: Writer, x: Value | None, shape: Sequence[int], number: float
) -> Value | Wire:
    return writer.graph.constant(np.full(shape, number, FLOAT32)) if x is None else x


def _are_shaped(shape: Sequence[int], *parameters: Value | None) -> bool:
    shapes = [p.shape for p in parameters if p is not None]
    return are_plain(*shape, *sum(shapes, ())) and all(own == tuple(shape) for own in shapes)


def _normalized(
    writer: Writer,
    op: str,
    x: Value | Wire,
    shape: Sequence[int],
    parameters: Sequence[Value | None],
    eps: float,
    **attributes: Any,
) -> Wire | None:
    """A node that takes a weight, a bias and perhaps more `parameters`, all of `shape`."""
    if not (are_plain(eps) and _are_shaped(shape, *parameters)):
        return None
    weight, bias, *others = parameters
    scaling = _or_filled(writer, weight, shape, 1), _or_filled(writer, bias, shape, 0)
    return _node(writer, op, x, *scaling, *others, epsilon=float(eps), **attributes)


def _batch_norm(writer: Writer, x: Value, eps: float, **given: Value | None) -> Wire | None:
    if given["running_mean"] is None:
        return None
    parameters = [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
    return _normalized(writer, "BatchNormalization", x, x.shape[1:2], parameters, eps)


def _layer_norm(
    writer: Writer, x: Value, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> Wire | None:
    shape = as_shape(normalized_shape)
    return _normalized(
        writer, "LayerNormalization", x, shape, [weight, bias], eps, axis=-len(shape)
    )


def _instance_norm(writer: Writer, x: Value, weight: Any, bias: Any, eps: float) -> Wire | None:
    return _normalized(writer, "InstanceNormalization", x, x.shape[1:2], [weight, bias], eps)


def _group_norm(
    writer: Writer, x: Value, num_groups: int, weight: Any, bias: Any, eps: float
) -> Wire | None:
    if not (are_plain(num_groups, eps) and _are_shaped(x.shape[1:2], weight, bias)):
        return None
    batch, channels, *spatial = node_of(x).shape
    members = product([build.apply("index_div", channels, const(num_groups)), *spatial])
    groups = writer.reshape(writer[x].cast(FLOAT32), [batch, const(num_groups), members])
    y = _normalized(writer, "InstanceNormalization", groups, [num_groups], [None, None], eps)
    assert y is not None
    y = writer.reshape(y, node_of(x).shape)
    for op, parameter in (("Mul", weight), ("Add", bias)):
        if parameter is not None:
            column = writer.unsqueeze(writer[parameter].cast(FLOAT32), range(1, x.ndim - 1))
            y = y.apply(op, column)
    return y


def _along_axis(op: str, writer: Writer, x: Value, axis: Axes) -> Wire | None:
    axes = normalize_axes(axis, x.ndim)
    return _node(writer, op, x, axis=axes[0]) if len(axes) == 1 else None


def _activation(op: str, **renamed: str) -> Rule:
    """The rule for a node whose attributes are the kernel's settings, some under other names."""

    def rule(writer: Writer, x: Value, **settings: Any) -> Wire | None:
        if not are_plain(*settings.values()):
            return None
        return _node(writer, op, x, **{renamed.get(k, k): float(v) for k, v in settings.items()})

    return rule


def _silu(writer: Writer, x: Value, alpha: float) -> Wire | None:
    if not (are_plain(alpha) and alpha == 1):
        return None
    return _node(writer, "Mul", x, _node(writer, "Sigmoid", x))


def _resample(
    writer: Writer, x: Value, stretches: Sequence[AxisResize], sampler: Sampler
) -> Wire | None:
    """Resize works out its coordinates in floats, so it is used where rounding cannot matter."""
    moved = {s.axis: s for s in stretches if not always_equal(s.up, s.down) or s.crop}
    if x.ndim != 4 or not {2, 3}.issuperset(moved) or sampler.antialias or sampler.exclude_outside:
        return None
    scales = [_exact_scale(moved[axis]) if axis in moved else 1 for axis in range(4)]
    settings = {"mode": sampler.mode, "coordinate_transformation_mode": sampler.coordinates}
    if sampler.mode == "nearest":
        fits = (sampler.coordinates, sampler.rounding) == ("asymmetric", "floor") and all(scales)
        settings["nearest_mode"] = "floor"
    else:
        fits = sampler.coordinates in _SMOOTH_COORDINATES
    if not fits:
        return None
    resize = functools.partial(
        _node, writer, "Resize", x, None, cubic_coeff_a=float(sampler.cubic_coefficient), **settings
    )
    if all(scales):
        return resize(writer.graph.constant(scales, FLOAT32))
    if all(always_equal(s.up * s.old, s.down * s.new) for s in moved.values()):
        sizes = [moved[axis].new if axis in moved else x.shape[axis] for axis in range(4)]
        return resize(None, writer.vector(sizes))
    return None


def _exact_scale(stretch: AxisResize) -> int:
    """The scale if it is a whole number, and otherwise zero."""
    whole = are_plain(stretch.up, stretch.down) and stretch.up % stretch.down == 0
    return stretch.up // stretch.down if whole else 0


_RULES: dict[Callable[..., Any], Rule] = {
    convolution.conv: _conv,
    convolution.conv_transpose: _conv_transpose,
    pooling.max_pool: functools.partial(_pool, "MaxPool"),
    pooling.avg_pool: functools.partial(_pool, "AveragePool"),
    pooling.adaptive_avg_pool: functools.partial(_global_pool, "GlobalAveragePool"),
    pooling.adaptive_max_pool: functools.partial(_global_pool, "GlobalMaxPool"),
    normalization.batch_norm: _batch_norm,
    normalization.layer_norm: _layer_norm,
    normalization.instance_norm: _instance_norm,
    normalization.group_norm: _group_norm,
    activations.softmax: functools.partial(_along_axis, "Softmax"),
    activations.log_softmax: functools.partial(_along_axis, "LogSoftmax"),
    activations.gelu: lambda writer, x, **settings: _node(writer, "Gelu", x, **settings),
    activations.sigmoid: _activation("Sigmoid"),
    activations.silu: _silu,
    activations.leaky_relu: _activation("LeakyRelu", negative_slope="alpha"),
    activations.elu: _activation("Elu"),
    activations.selu: _activation("Selu", scale="gamma"),
    activations.hardsigmoid: _activation("HardSigmoid"),
    activations.hardswish: _activation("HardSwish"),
    resampling.resample: _resample,
}
RULES = {kernel: _in_float32(rule) for kernel, rule in _RULES.items()}
