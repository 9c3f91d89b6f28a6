"""Rules for the network layers that have an ONNX node. Runtimes have most only in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, is_float
from jitnet.compiler.ir.expr import Apply, Const, const
from jitnet.compiler.ir.graph import Compute, Node
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.polynomials import product
from jitnet.graph.exporting.builder import OnnxValue
from jitnet.graph.exporting.context import Context, Rule, are_static, node_of
from jitnet.kernels import activations, convolution, normalization, pooling, resampling
from jitnet.kernels.resampling import AxisResize, Sampler
from jitnet.kernels.utils.axes import Axes, always_equal, as_shape, normalize_axes
from jitnet.kernels.utils.windows import Window, padding_pairs, per_axis, slide
from jitnet.lang import Value

_SMOOTH_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
"""The coordinate modes in which Resize interpolates as the op library does."""


def _in_float32(rule: Rule) -> Rule:
    """Restricts `rule` to calls whose operands are all floats of at most 32 bits."""

    def guarded(ctx: Context, **arguments: Any) -> Any:
        dtypes = [x.dtype for x in arguments.values() if isinstance(x, Value)]
        fits = all(is_float(dtype) and dtype.itemsize <= 4 for dtype in dtypes)
        return rule(ctx, **arguments) if fits and isinstance(arguments["x"], Value) else None

    return guarded


def _node(ctx: Context, op: str, *inputs: Value | OnnxValue | None, **attributes: Any) -> OnnxValue:
    values = (ctx[x].cast(FLOAT32) if isinstance(x, Value) else x for x in inputs)
    return ctx.graph.node(op, *values, **attributes)


def _sliding(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [w.taps for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
    }


def _conv(
    ctx: Context, x: Value, weight: Value, bias: Value | None, groups: int, **sliding: Any
) -> OnnxValue | None:
    windows = slide(x, weight.shape[2:], **sliding)
    settings = _sliding(windows)
    if not are_static(groups, *(number for row in settings.values() for number in row)):
        return None
    before, after = [w.before for w in windows], [w.after for w in windows]
    if are_static(*before, *after) and min(before + after) >= 0:
        return _node(ctx, "Conv", x, weight, bias, group=groups, pads=before + after, **settings)
    padded = _node(ctx, "Pad", x, ctx.vector([0, 0, *before, 0, 0, *after]))
    return _node(ctx, "Conv", padded, weight, bias, group=groups, **settings)


def _conv_transpose(
    ctx: Context, x: Value, weight: Value, bias: Value | None, groups: int, **given: Any
) -> OnnxValue | None:
    rank = x.ndim - 2
    before, after = zip(*padding_pairs(given["padding"], rank), strict=True)
    strides, dilations, extra = (
        per_axis(name, given[name], rank) for name in ("stride", "dilation", "output_padding")
    )
    if not are_static(groups, *weight.shape, *before, *after, *strides, *dilations, *extra):
        return None
    if min(before + after) < 0 or any(e >= s for e, s in zip(extra, strides, strict=True)):
        return None
    settings = {"strides": strides, "dilations": dilations, "output_padding": extra}
    pads = before + after
    return _node(ctx, "ConvTranspose", x, weight, bias, group=groups, pads=pads, **settings)


def _pool(
    op: str, ctx: Context, x: Value, count_include_pad: bool | None = None, **sliding: Any
) -> OnnxValue | None:
    """Ceil mode is written as extra padding, since runtimes disagree on it."""
    stride = sliding["kernel_size"] if sliding["stride"] is None else sliding["stride"]
    windows = slide(x, **sliding | {"stride": stride})
    if not all(are_static(w.taps, w.stride, w.dilation, w.before, w.after) for w in windows):
        return None
    after = [min(w.after + w.stride - 1, w.span - 1) if w.ceil_mode else w.after for w in windows]
    pads = [w.before for w in windows] + after
    counts_padding = count_include_pad and any(w.before or w.after for w in windows)
    if len(windows) > 3 or (counts_padding and sliding["ceil_mode"]):
        return None
    if not all(0 <= pad < w.taps for pad, w in zip(pads, windows * 2, strict=True)):
        return None
    if op == "MaxPool":
        return _max_pool(ctx, x, pads=pads, **_sliding(windows))
    counting = {"count_include_pad": 1} if counts_padding else {}
    return _node(ctx, op, x, pads=pads, **_sliding(windows), **counting)


def _max_pool(ctx: Context, x: Value, **window: Any) -> OnnxValue:
    """A max pool over `window`, or a global one, with the special values of `jl.max`.

    onnxruntime skips most NaNs, and may give the lowest finite number for -inf. So an average pool
    finds such windows, and the result is multiplied by a factor that is one for all others. Only
    these few kinds of node keep a CNN in onnxruntime's blocked NCHWc layout.
    """
    scope, counting = ("", {"count_include_pad": 1}) if window else ("Global", {})
    greatest = _node(ctx, f"{scope}MaxPool", x, **window)

    def mean(elements: Value | OnnxValue) -> OnnxValue:
        return _node(ctx, f"{scope}AveragePool", elements, **window, **counting)

    def step(elements: Value | OnnxValue) -> OnnxValue:
        """Zero for -inf, NaN for NaN, and otherwise one."""
        return _node(ctx, "HardSigmoid", elements, alpha=2.0**-30, beta=2.0**100)

    if _is_rectified(node_of(x)) and set(window.get("dilations", ())) <= {1}:
        return greatest * step(mean(x))  # each window has an element, and none is negative
    share = mean(step(x))  # of the elements above -inf
    has_none = _node(ctx, "HardSigmoid", share, alpha=-(2.0**60), beta=1.0)
    return greatest * (step(share) + has_none)  # twice the lowest finite number is -inf


def _is_rectified(node: Node) -> bool:
    match node:
        case Compute(body=Apply("maximum", (_, Const(value=0)))):
            return True
    return False


def _global_pool(op: str, ctx: Context, x: Value, output_size: Any) -> OnnxValue | None:
    cells = per_axis("output_size", output_size, x.ndim - 2)
    if not all(always_equal(n, 1) for n in cells):
        return None
    return _max_pool(ctx, x) if op == "GlobalMaxPool" else _node(ctx, op, x)


def _are_shaped(shape: Sequence[int], *parameters: Value | None) -> bool:
    shapes = [p.shape for p in parameters if p is not None]
    return are_static(*shape, *sum(shapes, ())) and all(own == tuple(shape) for own in shapes)


def _normalized(
    ctx: Context,
    op: str,
    x: Value | OnnxValue,
    shape: Sequence[int],
    parameters: Sequence[Value | None],
    eps: float,
    **attributes: Any,
) -> OnnxValue | None:
    """Emits a node that takes a weight, a bias and perhaps more `parameters`, all of `shape`."""
    if not (are_static(eps) and _are_shaped(shape, *parameters)):
        return None
    weight, bias, *others = parameters
    scale = ctx.graph.constant(np.ones(shape, FLOAT32)) if weight is None else weight
    shift = ctx.graph.constant(np.zeros(shape, FLOAT32)) if bias is None else bias
    return _node(ctx, op, x, scale, shift, *others, epsilon=float(eps), **attributes)


def _batch_norm(ctx: Context, x: Value, eps: float, **given: Value | None) -> OnnxValue | None:
    if given["running_mean"] is None:
        return None
    parameters = [given[name] for name in ("weight", "bias", "running_mean", "running_var")]
    return _normalized(ctx, "BatchNormalization", x, x.shape[1:2], parameters, eps)


def _layer_norm(
    ctx: Context, x: Value, normalized_shape: Any, weight: Any, bias: Any, eps: float
) -> OnnxValue | None:
    shape = as_shape(normalized_shape)
    return _normalized(ctx, "LayerNormalization", x, shape, [weight, bias], eps, axis=-len(shape))


def _instance_norm(ctx: Context, x: Value, weight: Any, bias: Any, eps: float) -> OnnxValue | None:
    return _normalized(ctx, "InstanceNormalization", x, x.shape[1:2], [weight, bias], eps)


def _group_norm(
    ctx: Context, x: Value, num_groups: int, weight: Any, bias: Any, eps: float
) -> OnnxValue | None:
    if not (are_static(num_groups, eps) and _are_shaped(x.shape[1:2], weight, bias)):
        return None
    batch, channels, *spatial = node_of(x).shape
    group_size = product([build.apply("index_div", channels, const(num_groups)), *spatial])
    groups = ctx.reshape(ctx[x].cast(FLOAT32), [batch, const(num_groups), group_size])
    y = _normalized(ctx, "InstanceNormalization", groups, [num_groups], [None, None], eps)
    assert y is not None
    y = ctx.reshape(y, node_of(x).shape)
    for op, parameter in (("Mul", weight), ("Add", bias)):
        if parameter is not None:
            column = ctx.unsqueeze(ctx[parameter].cast(FLOAT32), range(1, x.ndim - 1))
            y = y.apply(op, column)
    return y


def _along_axis(op: str, ctx: Context, x: Value, axis: Axes) -> OnnxValue | None:
    axes = normalize_axes(axis, x.ndim)
    return _node(ctx, op, x, axis=axes[0]) if len(axes) == 1 else None


def _activation(op: str, **renamed: str) -> Rule:
    """The rule for a node whose attributes are the op's arguments, some under other names."""

    def rule(ctx: Context, x: Value, **settings: Any) -> OnnxValue | None:
        if not are_static(*settings.values()):
            return None
        return _node(ctx, op, x, **{renamed.get(k, k): float(v) for k, v in settings.items()})

    return rule


def _silu(ctx: Context, x: Value, alpha: float) -> OnnxValue | None:
    if not (are_static(alpha) and alpha == 1):
        return None
    return _node(ctx, "Mul", x, _node(ctx, "Sigmoid", x))


def _resample(
    ctx: Context, x: Value, resizes: Sequence[AxisResize], sampler: Sampler
) -> OnnxValue | None:
    """Resize computes its coordinates in floats, so it is used where rounding cannot matter."""
    moved = {s.axis: s for s in resizes if not always_equal(s.up, s.down) or s.crop}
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
        _node, ctx, "Resize", x, None, cubic_coeff_a=float(sampler.cubic_coefficient), **settings
    )
    if all(scales):
        return resize(ctx.graph.constant(scales, FLOAT32))
    if all(always_equal(s.up * s.old, s.down * s.new) for s in moved.values()):
        sizes = [moved[axis].new if axis in moved else x.shape[axis] for axis in range(4)]
        return resize(None, ctx.vector(sizes))
    return None


def _exact_scale(resize: AxisResize) -> int:
    """The scale if it is an integer, and otherwise zero."""
    is_integer = are_static(resize.up, resize.down) and resize.up % resize.down == 0
    return resize.up // resize.down if is_integer else 0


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
    activations.gelu: lambda ctx, x, **settings: _node(ctx, "Gelu", x, **settings),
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
