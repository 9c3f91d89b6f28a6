"""Layers that are linear in their weights: dense, convolution and embedding."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from numpy.typing import DTypeLike

from jitnet.eager.ops import nn
from jitnet.eager.ops.arrays import arange, expand_dims, full
from jitnet.eager.ops.convert import operation
from jitnet.eager.ops.elementwise import equal, where
from jitnet.eager.ops.sampling import randn
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError
from jitnet.kernels.convolution import padded_conv
from jitnet.kernels.utils.windows import Padding, PerAxis, per_axis
from jitnet.nn.module import Module
from jitnet.nn.parameters import uniform

_padded_conv = operation(padded_conv)
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
"""The mode of `pad` for each `padding_mode` other than "zeros"."""


class Linear(Module):
    """`x @ weight.T + bias`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform((out_features, in_features), in_features, device, dtype)
        self.bias = uniform((out_features,), in_features, device, dtype) if bias else None

    def forward(self, x: Any) -> Any:
        return nn.linear(x, self.weight, self.bias)


class _Convolution(Module):
    _rank: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"groups must divide both {in_channels} and {out_channels} channels, not {groups}"
            )
        modes = ("zeros",) if self._transposed else ("zeros", *_PAD_MODES)
        if padding_mode not in modes:
            raise ArgumentError(
                f"{type(self).__name__} takes a padding_mode of {' or '.join(map(repr, modes))}, "
                f"not {padding_mode!r}"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = tuple(per_axis("kernel_size", kernel_size, self._rank, least=1))
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.padding_mode = padding_mode
        outer = in_channels if self._transposed else out_channels
        inner = out_channels if self._transposed else in_channels
        shape = (outer, inner // groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = uniform(shape, fan_in, device, dtype)
        self.bias = uniform((out_channels,), fan_in, device, dtype) if bias else None

    def forward(self, x: Any) -> Any:
        settings = self.stride, self.padding, self.dilation, self.groups
        if self.padding_mode == "zeros":
            return nn.conv(x, self.weight, self.bias, *settings)
        return _padded_conv(x, self.weight, self.bias, *settings, _PAD_MODES[self.padding_mode])


class _TransposedConvolution(_Convolution):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        *,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode
        super().__init__(in_channels, out_channels, *settings, device=device, dtype=dtype)
        self.output_padding = output_padding

    def forward(self, x: Any) -> Any:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return nn.conv_transpose(x, self.weight, self.bias, *settings)


class Conv1d(_Convolution):
    """A convolution over (batch, channels, length)."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution over (batch, channels, height, width)."""

    _rank = 2


class Conv3d(_Convolution):
    """A convolution over (batch, channels, depth, height, width)."""

    _rank = 3


class ConvTranspose1d(_TransposedConvolution):
    """A transposed convolution over (batch, channels, length)."""

    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution over (batch, channels, height, width)."""

    _rank = 2


class Embedding(Module):
    """A row of `weight` for each index. The row `padding_idx` starts at zero and is not trained."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ArgumentError(f"padding_idx {padding_idx} is not one of {num_embeddings} rows")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        rows = randn(num_embeddings, embedding_dim, dtype=dtype, device=device)
        if self.padding_idx is not None:
            rows = where(self._is_padding(arange(num_embeddings, device=device), device), 0, rows)
        self.weight = Variable(rows)

    def _is_padding(self, indices: Any, device: str) -> Any:
        return expand_dims(equal(indices, full((), self.padding_idx, device=device)), -1)

    def forward(self, indices: Any) -> Any:
        rows = nn.embedding(indices, self.weight)
        if self.padding_idx is None:
            return rows
        return where(self._is_padding(indices, rows.device), rows.detach(), rows)
