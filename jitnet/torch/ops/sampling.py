"""Grid sampling. Upsampling reaches the backend as a wrapped op, or decomposed into gathers."""

from __future__ import annotations

from typing import Any

from jitnet.kernels.grid_sampling import grid_sample
from jitnet.lang import Value
from jitnet.torch.ops.registry import converts
from jitnet.torch.vjp import vjp

_MODES = "linear", "nearest", "cubic"
_PADDINGS = "zeros", "border", "reflection"


@converts("grid_sampler_2d grid_sampler_3d")
def grid_sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    return grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], align_corners)


@converts("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sampler_backward(grad: Value, x: Value, grid: Value, *settings: Any) -> list[Value]:
    return vjp(lambda x, grid: grid_sampler(x, grid, *settings[:3]), [x, grid], [grad])
