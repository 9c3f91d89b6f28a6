"""Sliding-window geometry for convolution and pooling. A tap is an offset within the kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.utils.axes import integers, ndrange
from jitnet.lang import Scalar, Shape, Value

PerAxis: TypeAlias = int | Sequence[int]
"""One number for all spatial axes, or one for each."""

Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
"""Like `PerAxis`, where an axis may also have a pair (before, after); or one of `NAMED_PADDING`."""

NAMED_PADDING = ("valid", "same", "same_lower")
"""The last two give ceil(length / stride) outputs, with odd padding at the end or at the start."""


@dataclass(frozen=True)
class Window:
    """A window that slides along one axis of `length` elements."""

    length: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        """The dilated kernel size, from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """The output size. In ceil mode the last window may overhang, if it starts in the data."""
        after = min(self.after + self.stride - 1, self.span - 1) if self.ceil_mode else self.after
        return (self.before + self.length + after - self.span) // self.stride + 1

    def position(self, out: Scalar, tap: Scalar | int) -> Scalar:
        """The input index that `tap` reads for output index `out`."""
        return out * self.stride + tap * self.dilation - self.before

    def taps_within(self, out: Scalar, start: int, stop: int) -> Scalar:
        """How many taps fall in `range(start, stop)`."""
        origin = self.position(out, 0)
        first = jl.maximum((start - origin + self.dilation - 1) // self.dilation, 0)
        last = jl.minimum((stop - 1 - origin) // self.dilation, self.taps - 1)
        return jl.maximum(last - first + 1, 0)

    def padded_to_same(self, padding: str) -> Window:
        """This window with the least padding that gives ceil(length / stride) outputs."""
        last = (self.length - 1) // self.stride * self.stride
        total = jl.maximum(last + self.span - self.length, 0)
        before, after = split_padding(total, padding == "same")
        return replace(self, before=before, after=after, ceil_mode=False)


def split_padding(total: Any, odd_last: bool) -> tuple[int, int]:
    """`total` split into padding before and after."""
    small = total // 2
    return (small, total - small) if odd_last else (total - small, small)


def spatial_shape(x: Value) -> Shape:
    """The sizes that follow the batch and the channels."""
    if x.ndim < 3:
        raise ShapeError(f"expected (batch, channels, *spatial axes), but got shape {x.shape}")
    return x.shape[2:]


def per_axis(name: str, setting: Any, rank: int, least: int | None = None) -> list[Any]:
    """A setting as one item for each of `rank` spatial axes: integers, if `least` is given."""
    items = list(setting) if isinstance(setting, Sequence) else [setting] * rank
    if len(items) != rank:
        raise ArgumentError(f"{name} needs one item for each of {rank} spatial axes, not {setting}")
    if least is not None and any(item < least for item in integers(items, name)):
        raise ArgumentError(f"{name} must be at least {least}, not {setting}")
    return items


def padding_pairs(padding: Padding, rank: int) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if isinstance(padding, str):
        raise ArgumentError(f"padding must be made of numbers here, not {padding!r}")
    sides = (per_axis("a pair of paddings", p, 2) for p in per_axis("padding", padding, rank))
    return [(before, after) for before, after in sides]


def slide(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool = False,
) -> list[Window]:
    """One window for each spatial axis of `x`."""
    lengths = spatial_shape(x)
    rank, named = len(lengths), isinstance(padding, str)
    if named and padding not in NAMED_PADDING:
        raise ArgumentError(f"padding must be numbers or one of {NAMED_PADDING}, not {padding!r}")
    settings = zip(
        lengths,
        per_axis("the kernel size", kernel_size, rank, least=1),
        per_axis("stride", stride, rank, least=1),
        per_axis("dilation", dilation, rank, least=1),
        padding_pairs(0 if named else padding, rank),
        strict=True,
    )
    windows = [Window(n, taps, s, d, *pads, ceil_mode) for n, taps, s, d, pads in settings]
    if isinstance(padding, str) and padding != "valid":
        windows = [window.padded_to_same(padding) for window in windows]
    for axis, window in enumerate(windows, 2):
        if window.count < (0 if window.length == 0 else 1):
            padded = window.before + window.length + window.after
            raise ShapeError(
                f"a window of {window.span} elements does not fit axis {axis} of shape {x.shape}, "
                f"which has {padded} with its padding"
            )
    return windows


def output_sizes(windows: Sequence[Window]) -> Shape:
    """The spatial shape of the result."""
    return tuple(window.count for window in windows)


def taps(
    windows: Sequence[Window], out: Sequence[Scalar]
) -> Iterator[tuple[tuple[Scalar, ...], tuple[Scalar, ...]]]:
    """Reduction domain: each kernel offset for output index `out`, with its input index."""
    for tap in ndrange([window.taps for window in windows]):
        yield tap, tuple(w.position(p, t) for w, p, t in zip(windows, out, tap, strict=True))
