"""Layers that give one number for each window of each channel."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from jitnet.eager.ops import nn
from jitnet.kernels.utils.windows import Padding, PerAxis, per_axis
from jitnet.nn.module import Module


@dataclass(eq=False)
class _Pool(Module):
    _rank: ClassVar[int]
    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0

    def _window(self) -> tuple[Any, ...]:
        return per_axis("kernel_size", self.kernel_size, self._rank), self.stride, self.padding


@dataclass(eq=False)
class _MaxPool(_Pool):
    dilation: PerAxis = 1
    _: KW_ONLY
    ceil_mode: bool = False

    def forward(self, x: Any) -> Any:
        return nn.max_pool(x, *self._window(), self.dilation, self.ceil_mode)


@dataclass(eq=False)
class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, x: Any) -> Any:
        return nn.avg_pool(x, *self._window(), self.ceil_mode, self.count_include_pad)


@dataclass(eq=False)
class _AdaptiveMaxPool(Module):
    _rank: ClassVar[int]
    output_size: PerAxis

    def forward(self, x: Any) -> Any:
        return nn.adaptive_max_pool(x, per_axis("output_size", self.output_size, self._rank))


@dataclass(eq=False)
class _AdaptiveAvgPool(Module):
    _rank: ClassVar[int]
    output_size: PerAxis

    def forward(self, x: Any) -> Any:
        return nn.adaptive_avg_pool(x, per_axis("output_size", self.output_size, self._rank))


class MaxPool1d(_MaxPool):
    """The greatest element of each window of a sequence."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The greatest element of each window of an image."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The greatest element of each window of a volume."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window of a sequence."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of an image."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of a volume."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Maxima over `output_size` cells of a sequence."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Maxima over `output_size` cells of an image."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Maxima over `output_size` cells of a volume."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Means over `output_size` cells of a sequence."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Means over `output_size` cells of an image."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Means over `output_size` cells of a volume."""

    _rank = 3
