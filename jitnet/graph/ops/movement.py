"""Converters for shape queries and data movement."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jitnet.lang as jl
from jitnet.errors import ArgumentError, AxisError, ShapeError
from jitnet.graph.ops.operands import numbers, single_or
from jitnet.graph.ops.registry import converts
from jitnet.kernels import diagonals, indexing, movement, pixel_shuffle
from jitnet.kernels.utils.axes import normalize_axes
from jitnet.lang import Operand, Value

T = TypeVar("T")

_PAD_MODES = ("constant", "reflect", "edge", "wrap")


def _for_each_axis(x: Value, axes: Sequence[int] | None, given: Iterable[T], other: T) -> list[T]:
    """A setting for every axis of `x`: those `given` for `axes`, and `other` for the rest."""
    named, settings = normalize_axes(axes, x.ndim), list(given)
    if len(settings) != len(named):
        raise ShapeError(f"expected settings for the axes {named}, but got {settings}")
    return [settings[named.index(k)] if k in named else other for k in range(x.ndim)]


@converts("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return jl.vector(x.shape[start:end])


@converts("Size")
def size(x: Value) -> Value:
    return jl.compute((), lambda: x.size, "int64")


@converts("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = jl.known(shape)
    if not allowzero:
        if any(size == 0 for size in sizes[x.ndim :]):
            raise ShapeError(f"a 0 in {sizes} copies an axis that the shape {x.shape} lacks")
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return movement.reshape(x, sizes)


@converts("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    if not -x.ndim <= axis <= x.ndim:
        raise AxisError(f"cannot divide the shape {x.shape} at axis {axis}")
    return movement.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze_by_attribute(x: Value, *, axes: Sequence[int] = ()) -> Value:
    return movement.squeeze(x, axes or None)


@converts("Squeeze", since=13)
def squeeze(x: Value, axes: Value | None = None) -> Value:
    return movement.squeeze(x, numbers(axes) or None)


@converts("Unsqueeze")
def unsqueeze_by_attribute(x: Value, *, axes: Sequence[int]) -> Value:
    return movement.expand_dims(x, axes)


@converts("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return movement.expand_dims(x, jl.known(axes))


@converts("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return movement.transpose(x, perm)


@converts("Expand")
def expand(x: Value, shape: Value) -> Value:
    return movement.broadcast_to(x, jl.broadcast_shapes(x.shape, jl.known(shape)))


@converts("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return movement.tile(x, _for_each_axis(x, None, jl.known(repeats), 1))


def _sliced(
    x: Value,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None = None,
) -> Value:
    axes = normalize_axes(range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} must match")
    # Unlike in Python, a backward slice that starts before its axis takes the first element.
    starts = [
        0 if step < 0 and start < -x.shape[axis] else start
        for start, step, axis in zip(starts, steps, axes, strict=True)
    ]
    parts = _for_each_axis(x, axes, map(slice, starts, ends, steps), slice(None))
    return movement.strided_slice(x, parts)


@converts("Slice")
def slice_by_attributes(
    x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Value:
    return _sliced(x, starts, ends, axes)


@converts("Slice", since=10)
def slice_by_inputs(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    return _sliced(x, jl.known(starts), jl.known(ends), numbers(axes), numbers(steps))


@converts("Concat")
def concat(*parts: Value, axis: int) -> Value:
    """As in onnxruntime, a part that adds nothing along `axis` may differ in its other sizes."""

    def adds_nothing(x: Value) -> bool:
        return -x.ndim <= axis < x.ndim and type(x.shape[axis]) is int and x.shape[axis] == 0

    is_alike = len({(x.ndim, x.dtype) for x in parts}) == 1
    kept = [x for x in parts if not (is_alike and adds_nothing(x))]
    return movement.concatenate(kept or parts, axis)


@converts("Split")
def split_by_attribute(
    x: Value, *, outputs: int, axis: int = 0, split: Sequence[int] | None = None
) -> tuple[Value, ...]:
    if split and len(split) != outputs:
        raise ShapeError(f"the lengths {split} do not match the node's {outputs} outputs")
    parts = movement.split_sizes(x, split, axis) if split else movement.split(x, outputs, axis)
    return tuple(parts)


@converts("Split", since=13)
def split(
    x: Value,
    lengths: Value | None = None,
    *,
    outputs: int,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Value, ...]:
    sizes = numbers(lengths)
    if num_outputs is not None:
        if sizes or num_outputs != outputs:
            raise ArgumentError(f"num_outputs must be {outputs}, and excludes the input `split`")
        length = x.shape[jl.normalize_axis(axis, x.ndim)]
        piece = (length + outputs - 1) // outputs
        sizes = [piece] * (outputs - 1) + [length - piece * (outputs - 1)]
    return split_by_attribute(x, outputs=outputs, axis=axis, split=sizes)


def _padded(
    x: Value, pads: Sequence[int], axes: Sequence[int] | None, mode: str, value: Operand
) -> Value:
    if len(pads) % 2:
        raise ShapeError(f"pads must hold a start and an end for each axis, but it is {pads}")
    pairs = zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)
    return movement.pad(x, _for_each_axis(x, axes, pairs, (0, 0)), mode, value)


@converts("Pad", mode=_PAD_MODES)
def pad_by_attributes(
    x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Value:
    return _padded(x, pads, None, mode, value)


@converts("Pad", since=11, mode=_PAD_MODES)
def pad(
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    return _padded(x, jl.known(pads), numbers(axes), mode, single_or(value, 0))


@converts("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    def widths(old: int, new: int | None) -> tuple[int, int]:
        growth = 0 if new is None else new - old
        before = growth // 2 if growth >= 0 else -(-growth // 2)
        return before, growth - before

    sizes = _for_each_axis(x, axes, jl.known(shape), None)
    return movement.pad(x, list(map(widths, x.shape, sizes)))


@converts("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return (diagonals.triu if upper else diagonals.tril)(x, single_or(k, 0))


@converts("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return pixel_shuffle.depth_to_space(x, blocksize, blocks_first=mode == "DCR")


@converts("SpaceToDepth", mode=("DCR", "CRD"))
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return pixel_shuffle.space_to_depth(x, blocksize, blocks_first=mode == "DCR")


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return indexing.reverse_sequence(x, lengths, time_axis, batch_axis)
