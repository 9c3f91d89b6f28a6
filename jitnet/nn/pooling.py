"""Max, average and adaptive pooling layers."""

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
    """Max pooling over (batch, channels, length)."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """Max pooling over (batch, channels, height, width)."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """Max pooling over (batch, channels, depth, height, width)."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """Average pooling over (batch, channels, length)."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """Average pooling over (batch, channels, height, width)."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """Average pooling over (batch, channels, depth, height, width)."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of a sequence to the length `output_size`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of an image to `output_size`."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max pooling of a volume to `output_size`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling of a sequence to the length `output_size`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling of an image to `output_size`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average pooling of a volume to `output_size`."""

    _rank = 3
