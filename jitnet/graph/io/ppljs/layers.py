"""Each layer type as ONNX nodes, by Caffe's conventions.

A layer's function takes the builder, its inputs by position and its attributes by keyword, so its
signature is what a file is checked against. A `Count` is at least one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import numpy_helper

from jitnet.errors import ModelError, UnsupportedError
from jitnet.graph.io.ppljs.builder import Net, Shaped

Count: TypeAlias = int
Choice: TypeAlias = int | str

_MOST_SHUFFLED = 1 << 20  # channels; their order is a constant of the graph


def _chosen(attribute: str, given: Choice, *options: str) -> str:
    """Resolves an enum given by name or by index. An option lists its main name first."""
    for number, option in enumerate(options):
        if str(given).lower() in (str(number), *option.split()):
            return option.split()[0]
    names = ", ".join(f"{number} or {option.split()[0]!r}" for number, option in enumerate(options))
    raise UnsupportedError(f"{attribute} must be one of {names}, not {given!r}")


def _spatial(x: Shaped, attribute: str, given: Sequence[int], sides: int = 1) -> list[int]:
    """Expands a setting to each spatial axis of `x`; with `sides=2`, to starts and then ends."""
    rank = len(x.shape) - 2
    if rank < 1:
        raise ModelError(f"it takes batch, channels and spatial axes, not the shape {x.shape}")
    if len(given) not in (1, rank, sides * rank) or min(given) < 0:
        raise ModelError(f"{attribute} of {list(given)} does not suit {rank} spatial axes")
    return list(given) * (sides * rank // len(given))


def _image(x: Shaped) -> Shaped:
    if len(x.shape) != 4:
        raise ModelError(f"it takes batch, channels, height and width, not the shape {x.shape}")
    return x


def _divided(size: int, parts: int, what: str) -> int:
    if size % parts:
        raise ModelError(f"{size} {what} do not divide by {parts}")
    return size // parts


def _bias(net: Net, wanted: bool | None, *shape: int) -> Shaped | None:
    """Where the file does not say, a layer has a bias if it has a blob left."""
    return net.weight("bias", *shape) if wanted or (wanted is None and net.blobs) else None


def convolution(
    net: Net,
    x: Shaped,
    *,
    kernel_shape: Sequence[Count],
    strides: Sequence[Count] = (1,),
    dilations: Sequence[Count] = (1,),
    pads: Sequence[int] = (0,),
    group: Count = 1,
    bias_term: bool | None = None,
    reluFuseType: Choice = "none",
) -> Shaped:
    kernel = _spatial(x, "kernel_shape", kernel_shape)
    weight = net.weight("weight", -1, _divided(x.channels, group, "channels"), *kernel)
    [filters] = weight.sizes(0, 1)
    _divided(filters, group, "filters")
    window = {
        "strides": _spatial(x, "strides", strides),
        "dilations": _spatial(x, "dilations", dilations),
        "pads": _spatial(x, "pads", pads, sides=2),
    }
    y = net.node("Conv", x, weight, _bias(net, bias_term, filters), group=group, **window)
    match _chosen("reluFuseType", reluFuseType, "none", "relu", "relu6"):
        case "relu":
            return net.node("Relu", y)
        case "relu6":
            return net.node("Clip", y, 0, 6)
    return y


def pooling(
    net: Net,
    x: Shaped,
    *,
    window: Sequence[int] = (0,),
    stride: Sequence[int] = (1,),
    pads: Sequence[int] = (0,),
    global_pooling: bool = False,
    pooling_mode: Choice = "max",
    ceil_mode: bool = True,
) -> Shaped:
    averages = _chosen("pooling_mode", pooling_mode, "max", "ave avg average") == "ave"
    op_type, kernel = "AveragePool" if averages else "MaxPool", _spatial(x, "window", window)
    if global_pooling:
        return net.node(f"Global{op_type}", x)
    strides, sides = _spatial(x, "stride", stride), _spatial(x, "pads", pads, sides=2)
    if 0 in strides or any(pad >= taps for pad, taps in zip(sides, kernel * 2, strict=True)):
        raise ModelError(
            f"it needs a stride above 0 and a window wider than its pads, "
            f"but has stride {strides}, window {kernel} and pads {sides}"
        )
    settings = {"kernel_shape": kernel, "strides": strides, "pads": sides, "ceil_mode": ceil_mode}
    return net.node(op_type, x, **settings, count_include_pad=1 if averages else None)


def fully_connected(
    net: Net, x: Shaped, *, num_output: Count, axis: int = 1, bias_term: bool | None = None
) -> Shaped:
    features = math.prod(x.sizes(axis))
    weight = net.weight("weight", num_output, features)
    bias, rows = _bias(net, bias_term, num_output), x.axis(axis)
    if rows == 1:
        return net.node("Gemm", net.node("Flatten", x), weight, bias, transB=1)
    flat = net.node("Reshape", x, [*[0] * rows, features])
    y = net.node("MatMul", flat, net.node("Transpose", weight))
    return y if bias is None else net.node("Add", y, bias)


def batch_norm(
    net: Net,
    x: Shaped,
    *,
    use_global: bool = True,
    moving_average_fraction: float = 0.999,
    eps: float = 1e-5,
) -> Shaped:
    if not use_global:
        net.blobs.clear()
        others = [axis for axis in range(len(x.shape)) if axis != x.axis(1)]
        centred = net.node("Sub", x, net.node("ReduceMean", x, others))
        variance = net.node("ReduceMean", net.node("Mul", centred, centred), others)
        return net.node("Div", centred, net.node("Sqrt", net.node("Add", variance, eps)))
    sums = {role: net.blob(role, x.channels) for role in ("mean", "variance")}
    [count] = net.blob("count", 1) if net.blobs else [1]
    statistics = [net.stored(role, total / (count or math.inf)) for role, total in sums.items()]
    # Made by nodes, the scale and the shift stay one and zero in training.
    scale, shift = (
        net.node("ConstantOfShape", [x.channels], value=numpy_helper.from_array(value))
        for value in np.array([[1], [0]], np.float32)
    )
    settings = {"epsilon": eps, "momentum": moving_average_fraction}
    return net.node("BatchNormalization", x, scale, shift, *statistics, **settings)


def scale(
    net: Net,
    x: Shaped,
    multiplier: Shaped | None = None,
    *,
    axis: int = 1,
    num_axis: int = 1,
    bias: bool | None = None,
) -> Shaped:
    first, rank = x.axis(axis), len(x.shape)
    count = len(multiplier.shape) if multiplier else rank - first if num_axis == -1 else num_axis
    if not 0 <= count <= rank - first:
        raise ModelError(f"the shape {x.shape} has no {count} axes from axis {axis} on")
    trailing = list(range(count, rank - first))

    def shape() -> list[int]:
        return x.sizes(first, first + count) + [1] * len(trailing)

    if multiplier is None:
        multiplier = net.weight("scale", *shape())
    elif trailing:
        multiplier = net.node("Unsqueeze", multiplier, trailing)
    y = net.node("Mul", x, multiplier)
    shift = _bias(net, bias, *shape()) if bias or net.blobs else None
    return y if shift is None else net.node("Add", y, shift)


def elementwise(
    net: Net, first: Shaped, *others: Shaped, mode: Choice = "sum", coeff: Sequence[float] = ()
) -> Shaped:
    inputs, operation = [first, *others], _chosen("mode", mode, "prod mul", "sum add", "max")
    if coeff and len(coeff) != len(inputs):
        raise ModelError(f"its {len(inputs)} inputs need as many numbers in coeff, not {coeff}")
    if set(coeff) - {1}:
        if operation != "sum":
            raise ModelError(f"only a sum takes coefficients, but the mode is {operation!r}")
        inputs = [net.node("Mul", x, c) for x, c in zip(inputs, coeff, strict=True)]
    if operation == "prod" and others:
        return functools.reduce(functools.partial(net.node, "Mul"), inputs)
    return net.node("Max" if operation == "max" else "Sum", *inputs)


def softmax(net: Net, x: Shaped, *, axis: int = 1) -> Shaped:
    return net.node("Softmax", x, axis=x.axis(axis))


def prelu(net: Net, x: Shaped, *, channel_shared: bool = False) -> Shaped:
    shape = [1] if channel_shared else [x.channels, *[1] * (len(x.shape) - 2)]
    return net.node("PRelu", x, net.weight("slope", *shape))


def clip(net: Net, x: Shaped, *, min: float | None = None, max: float | None = None) -> Shaped:
    return net.node("Clip", x, min, max)


def logarithm(
    net: Net, x: Shaped, *, base: float = -1, scale: float = 1, shift: float = 0
) -> Shaped:
    if base == 1 or (base <= 0 and base != -1):
        raise ModelError(f"base must be positive and not 1, or -1 for e, but it is {base}")
    y = net.node("Log", net.node("Add", net.node("Mul", x, scale), shift))
    return y if base == -1 else net.node("Div", y, math.log(base))


def concat(net: Net, first: Shaped, *others: Shaped, axis: int = 1, concat_dim: int = 1) -> Shaped:
    named = {first.axis(given) for given in (axis, concat_dim) if given != 1}
    if len(named) > 1:
        raise ModelError(f"axis is {axis}, but its other name concat_dim is {concat_dim}")
    return net.node("Concat", first, *others, axis=max(named, default=1))


def slices(
    net: Net, x: Shaped, *, slice_point: Sequence[Count] = (), axis: int = 1
) -> list[Shaped]:
    [length] = x.sizes(axis, x.axis(axis) + 1)
    if not slice_point:
        step = _divided(length, net.outputs, "elements")
        slice_point = range(step, length, step)
    lengths = [stop - start for start, stop in itertools.pairwise([0, *slice_point, length])]
    if min(lengths) < 1:
        raise ModelError(f"slice_point must rise within the {length} elements, not {slice_point}")
    return net.results("Split", len(lengths), x, lengths, axis=axis)


def tile(net: Net, x: Shaped, *, tiles: Count, axis: int = 1) -> Shaped:
    along = x.axis(axis)
    return net.node("Tile", x, [tiles if k == along else 1 for k in range(len(x.shape))])


def channel_shuffle(net: Net, x: Shaped, *, group: Count = 1) -> Shaped:
    if x.channels > _MOST_SHUFFLED:
        raise ModelError(
            f"it can reorder {_MOST_SHUFFLED:,} channels, but there are {x.channels:,}"
        )
    groups = np.arange(x.channels).reshape(group, _divided(x.channels, group, "channels"))
    return net.node("Gather", x, groups.T.ravel().tolist(), axis=1)


def subpixel_up(net: Net, x: Shaped, *, upsample: Count) -> Shaped:
    _divided(_image(x).channels, upsample**2, "channels")
    return net.node("DepthToSpace", x, blocksize=upsample, mode="CRD")


def subpixel_down(net: Net, x: Shaped, *, downsample: Count) -> Shaped:
    for size in filter(None, _image(x).shape[2:]):
        _divided(size, downsample, "pixels")
    blocks_first = net.node("SpaceToDepth", x, blocksize=downsample)
    return channel_shuffle(net, blocks_first, group=downsample**2)


def reflection_pad(net: Net, x: Shaped, *, pad_h: int = 0, pad_w: int = 0) -> Shaped:
    for pad, size in zip((pad_h, pad_w), _image(x).shape[2:], strict=True):
        if not 0 <= pad < (size or math.inf):
            raise ModelError(f"an axis of {size} pixels cannot be mirrored by {pad}")
    return net.node("Pad", x, [0, 0, pad_h, pad_w] * 2, mode="reflect")


def interpolation(
    net: Net,
    x: Shaped,
    *,
    interp_height: int = 0,
    interp_width: int = 0,
    zoom_factor: int = 1,
    shrink_factor: int = 1,
    pad_beg: int = 0,
    pad_end: int = 0,
    align_corners: bool = True,
    mode: Choice = "bilinear",
) -> Shaped:
    if max(pad_beg, pad_end) > 0:
        raise ModelError(f"pad_beg and pad_end can only crop, but are {pad_beg} and {pad_end}")
    if pad_beg or pad_end:
        x = net.node("Pad", _image(x), [0, 0, pad_beg, pad_beg, 0, 0, pad_end, pad_end])
    sizes = [interp_height, interp_width]
    if min(sizes) < 1:
        zoom, shrink = max(zoom_factor, 1), max(shrink_factor, 1)
        scaled = [(size - 1) // shrink * zoom + 1 for size in _image(x).sizes(2)]
        sizes = [given if given > 0 else own for given, own in zip(sizes, scaled, strict=True)]
    filtering = _chosen("mode", mode, "nearest", "linear bilinear")
    otherwise = "half_pixel" if filtering == "linear" else "asymmetric"
    settings = {
        "coordinate_transformation_mode": "align_corners" if align_corners else otherwise,
        "nearest_mode": "round_prefer_ceil" if align_corners else "floor",
    }
    return net.node("Resize", _image(x), None, None, sizes, axes=[2, 3], mode=filtering, **settings)


LAYERS: dict[str, Callable[..., Any]] = {
    "Convolution": convolution,
    "Pooling": pooling,
    "Fc": fully_connected,
    "Batchnorm": batch_norm,
    "Scale": scale,
    "Elewise": elementwise,
    "Softmax": softmax,
    "PReLU": prelu,
    "Clip": clip,
    "Log": logarithm,
    "Concat": concat,
    "Slice": slices,
    "Tile": tile,
    "ChannelShuffle": channel_shuffle,
    "SubpixelUp": subpixel_up,
    "SubpixelDown": subpixel_down,
    "ReflectionPad": reflection_pad,
    "Interp": interpolation,
}
