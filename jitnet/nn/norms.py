"""Normalization layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.eager.ops import nn
from jitnet.eager.ops.convert import as_tensor_like, operation
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels import normalization
from jitnet.kernels.utils.axes import as_shape
from jitnet.kernels.utils.precision import element, widened
from jitnet.lang import Value
from jitnet.nn.module import Module
from jitnet.nn.parameters import filled

_standardize_batch = operation(normalization.standardize_batch)


def running_statistics(
    old: Sequence[Value], seen: Sequence[Value], count: int, momentum: float | None
) -> tuple[Value, ...]:
    """Update the running mean, variance and batch count by a batch of `count` values a channel."""
    (mean, variance, batches), (seen_mean, seen_variance) = old, seen
    batches, dtype = batches + 1, seen_mean.dtype
    rate = 1 / jl.cast(batches, dtype) if momentum is None else momentum

    def blend(running: Value, towards: Value) -> Value:
        return jl.cast(widened(running) * (1 - rate) + towards * rate, running.dtype)

    unbiased = seen_variance * element(count, dtype) / (count - 1)
    return blend(mean, seen_mean), blend(variance, unbiased), batches


_track = operation(jl.define(running_statistics), "count")


class _Norm(Module):
    weight: Variable | None
    bias: Variable | None

    def __init__(
        self, shape: Any, eps: Any, weight: bool, bias: bool, device: str, dtype: DTypeLike
    ) -> None:
        self.eps = eps
        self.weight = filled(shape, 1, device, dtype) if weight else None
        self.bias = filled(shape, 0, device, dtype) if weight and bias else None


class _ChannelNorm(_Norm):
    _ranks: ClassVar[tuple[int, ...]]
    num_features: int

    def _checked(self, x: Any) -> Any:
        x = as_tensor_like(x)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__} takes {' or '.join(map(str, self._ranks))} axes, with "
                f"{self.num_features} channels on axis 1, but the shape is {x.shape}"
            )
        return x


class _BatchNorm(_ChannelNorm):
    running_mean: Variable
    running_var: Variable
    num_batches_tracked: Variable

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        self.num_features, self.momentum = num_features, momentum
        self.track_running_stats = track_running_stats
        super().__init__(num_features, eps, affine, affine, device, dtype)
        if track_running_stats:
            self.register_buffer("running_mean", filled(num_features, 0, device, dtype))
            self.register_buffer("running_var", filled(num_features, 1, device, dtype))
            self.num_batches_tracked = Variable(np.int64(0), requires_grad=False, device=device)

    def forward(self, x: Any) -> Any:
        x, affine = self._checked(x), (self.weight, self.bias)
        if not self.training:
            kept = self._running()[:2] or (None, None)
            return nn.batch_norm(x, *kept, *affine, eps=self.eps)
        if (count := x.shape[0] * math.prod(x.shape[2:])) < 2:
            raise ShapeError(f"training needs two values or more a channel, not shape {x.shape}")
        y, *seen = _standardize_batch(x, *affine, self.eps)
        if running := self._running():
            updated = _track(running, [part.detach() for part in seen], count, self.momentum)
            for variable, value in zip(running, updated, strict=True):
                variable.assign(value)
        return y

    def _running(self) -> list[Variable]:
        if not self.track_running_stats:
            return []
        return [self.running_mean, self.running_var, self.num_batches_tracked]


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel by batch statistics in training, and otherwise by running ones."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for images."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm1d` for volumes."""

    _ranks = (5,)


class InstanceNorm(_ChannelNorm):
    """Normalizes each channel of each sample over its one, two or three spatial axes."""

    _ranks: ClassVar[tuple[int, ...]] = (3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        self.num_features = num_features
        super().__init__(num_features, eps, affine, affine, device, dtype)

    def forward(self, x: Any) -> Any:
        return nn.instance_norm(self._checked(x), self.weight, self.bias, self.eps)


class InstanceNorm1d(InstanceNorm):
    """`InstanceNorm` for sequences."""

    _ranks = (3,)


class InstanceNorm2d(InstanceNorm):
    """`InstanceNorm` for images."""

    _ranks = (4,)


class InstanceNorm3d(InstanceNorm):
    """`InstanceNorm` for volumes."""

    _ranks = (5,)


class GroupNorm(_Norm):
    """Normalizes each sample over each of `num_groups` groups of adjacent channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"num_groups must divide {num_channels} channels, not {num_groups}")
        self.num_groups, self.num_channels = num_groups, num_channels
        super().__init__(num_channels, eps, affine, affine, device, dtype)

    def forward(self, x: Any) -> Any:
        return nn.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class LayerNorm(_Norm):
    """Normalizes the input over its last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)

    def forward(self, x: Any) -> Any:
        return nn.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides by the root mean square over the last axes. `eps` defaults to machine epsilon."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        self.normalized_shape = as_shape(normalized_shape)
        super().__init__(normalized_shape, eps, elementwise_affine, False, device, dtype)

    def forward(self, x: Any) -> Any:
        return nn.rms_norm(x, self.normalized_shape, self.weight, self.eps)
