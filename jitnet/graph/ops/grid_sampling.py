"""Converters for GridSample, AffineGrid, DeformConv and RoI pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.graph.ops.convolution import check_kernel, padding_of
from jitnet.graph.ops.registry import converts, forwards_to
from jitnet.kernels import grid_sampling, roi_pooling
from jitnet.kernels.grid_sampling import BORDERS
from jitnet.kernels.movement import narrow
from jitnet.kernels.resampling import RADII
from jitnet.lang import Value

_ALIGNED = {"half_pixel": True, "output_half_pixel": False}


# Opset 20 dropped the "bi" from the modes' names. Exporters mix them up, so accept both.
@converts("GridSample", since=16, mode=(*RADII, "bilinear", "bicubic"), padding_mode=BORDERS)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode = mode.removeprefix("bi")
    return grid_sampling.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@converts("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    return grid_sampling.affine_grid(theta, jl.known(size), bool(align_corners))


@converts("DeformConv", since=19)
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    check_kernel(w, kernel_shape)
    window = strides or 1, padding_of("NOTSET", pads), dilations or 1
    return grid_sampling.deform_conv(x, offset, w, b, mask, *window, group, offset_group)


@converts("RoiAlign", since=16, mode=("avg", "max"), coordinate_transformation_mode=_ALIGNED)
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    cells, aligned = (output_height, output_width), _ALIGNED[coordinate_transformation_mode]
    settings = cells, spatial_scale, sampling_ratio, aligned, mode
    return roi_pooling.roi_align(x, rois, batch_indices, *settings)


@converts("RoiAlign", since=10, mode=("avg", "max"))
@forwards_to(roi_align, without=["coordinate_transformation_mode"])
def roi_align_10(x: Value, rois: Value, batch_indices: Value, **attributes: Any) -> Value:
    attributes["coordinate_transformation_mode"] = "output_half_pixel"
    return roi_align(x, rois, batch_indices, **attributes)


@converts("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ShapeError(f"rois are rows of a sample and four coordinates, not shape {rois.shape}")
    samples = jl.compute(rois.shape[0], lambda box: rois[box, 0], "int64")
    return roi_pooling.roi_pool(x, narrow(rois, 1, 1, 4), samples, pooled_shape, spatial_scale)
