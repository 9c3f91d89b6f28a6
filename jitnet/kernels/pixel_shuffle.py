"""Rearrangements between the spatial axes and the channels or batch of channels-first images."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.movement import pad, reshape, swapaxes
from jitnet.lang import Scalar, Value


def _check(x: Value, blocks: Sequence[int]) -> None:
    if x.ndim < 3 or len(blocks) != x.ndim - 2:
        raise ShapeError(f"expected batch, channels and an axis for each block, but got {x.shape}")
    if any(block < 1 for block in blocks):
        raise ArgumentError(f"blocks must be at least 1 wide, not {tuple(blocks)}")


def _divided(sizes: Sequence[int], blocks: Sequence[int], what: str) -> list[int]:
    if any(size % block for size, block in zip(sizes, blocks, strict=True)):
        raise ShapeError(f"{what} must be a multiple of {tuple(blocks)}, but is {tuple(sizes)}")
    return [size // block for size, block in zip(sizes, blocks, strict=True)]


def _split_index(at: Sequence[Scalar], blocks: Sequence[int]) -> tuple[list[Scalar], Scalar]:
    """Split the pixel index `at` into its block's index and its flat offset in the block."""
    pairs = list(zip(at, blocks, strict=True))
    return [i // block for i, block in pairs], jl.ravel([i % block for i, block in pairs], blocks)


def _join_index(coarse: Sequence[Scalar], fine: Scalar, blocks: Sequence[int]) -> list[Scalar]:
    """The inverse of `_split_index`."""
    parts = zip(coarse, jl.unravel(fine, blocks), blocks, strict=True)
    return [i * block + offset for i, offset, block in parts]


@jl.define
def depth_to_space(x: Value, block: int, *, blocks_first: bool = True) -> Value:
    """Move channels into blocks of pixels.

    Input channels are ordered (offset in the block, output channel) if `blocks_first` (ONNX's DCR),
    and otherwise the reverse (CRD).
    """
    blocks = [block] * (x.ndim - 2)
    _check(x, blocks)
    (batch, channels, *image), area = x.shape, math.prod(blocks)
    [depth] = _divided([channels], [area], "the number of channels")

    def process(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        coarse, fine = _split_index(at, blocks)
        return x[n, fine * depth + c if blocks_first else c * area + fine, *coarse]

    return jl.compute((batch, depth, *(size * block for size in image)), process)


@jl.define
def space_to_depth(x: Value, block: int, *, blocks_first: bool = True) -> Value:
    """Move blocks of pixels into channels: the inverse of `depth_to_space`."""
    blocks = [block] * (x.ndim - 2)
    _check(x, blocks)
    (batch, depth, *image), area = x.shape, math.prod(blocks)

    def process(n: Scalar, channel: Scalar, *coarse: Scalar) -> Scalar:
        if blocks_first:
            fine, c = jl.unravel(channel, (area, depth))
        else:
            c, fine = jl.unravel(channel, (depth, area))
        return x[n, c, *_join_index(coarse, fine, blocks)]

    return jl.compute((batch, depth * area, *_divided(image, blocks, "the image size")), process)


@jl.define
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    """`depth_to_space` in the order of sub-pixel convolution."""
    return depth_to_space(x, upscale_factor, blocks_first=False)


@jl.define
def pixel_unshuffle(x: Value, downscale_factor: int) -> Value:
    """The inverse of `pixel_shuffle`."""
    return space_to_depth(x, downscale_factor, blocks_first=False)


@jl.define
def space_to_batch(x: Value, blocks: Sequence[int], pads: Sequence[Sequence[int]] = ()) -> Value:
    """Zero-pad each axis by `(before, after)`, then move the offset in each block to the batch."""
    _check(x, blocks)
    x = pad(x, [(0, 0), (0, 0), *pads]) if pads else x
    (batch, channels, *image), area = x.shape, math.prod(blocks)

    def process(entry: Scalar, c: Scalar, *coarse: Scalar) -> Scalar:
        fine, n = jl.unravel(entry, (area, batch))
        return x[n, c, *_join_index(coarse, fine, blocks)]

    return jl.compute((area * batch, channels, *_divided(image, blocks, "the image size")), process)


@jl.define
def batch_to_space(x: Value, blocks: Sequence[int], crops: Sequence[Sequence[int]] = ()) -> Value:
    """The inverse of `space_to_batch`."""
    _check(x, blocks)
    entries, channels, *image = x.shape
    [batch] = _divided([entries], [math.prod(blocks)], "the batch size")

    def process(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        coarse, fine = _split_index(at, blocks)
        return x[fine * batch + n, c, *coarse]

    sizes = (size * block for size, block in zip(image, blocks, strict=True))
    y = jl.compute((batch, channels, *sizes), process)
    return pad(y, [(0, 0), (0, 0), *((-a, -b) for a, b in crops)]) if crops else y


@jl.define
def channel_shuffle(x: Value, groups: int) -> Value:
    """Split the channels into `groups` equal groups and interleave them, as in ShuffleNet."""
    if x.ndim < 2 or groups < 1:
        raise ShapeError(f"cannot divide axis 1 of the shape {x.shape} into {groups} groups")
    batch, channels, *image = x.shape
    [members] = _divided([channels], [groups], "the number of channels")
    return reshape(swapaxes(reshape(x, (batch, groups, members, *image)), 1, 2), x.shape)
