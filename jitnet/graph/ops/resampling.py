"""Converters for Resize and Upsample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError
from jitnet.graph.ops.registry import converts
from jitnet.kernels.resampling import COORDINATES, RADII, ROUNDINGS, AxisResize, Sampler, resample
from jitnet.lang import Value

_OLD_MODES = ("nearest", "linear")


@converts(
    "Resize",
    since=11,
    mode=RADII,
    coordinate_transformation_mode=COORDINATES,
    nearest_mode=ROUNDINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    axes = [jl.normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    ratios, lengths = ([] if given is None else jl.known(given) for given in (scales, sizes))
    if sorted([len(ratios), len(lengths)]) != [0, len(axes)]:
        raise ArgumentError(
            f"expected either scales or sizes for {len(axes)} axes, "
            f"but got {len(ratios)} scales and {len(lengths)} sizes"
        )
    resizes = [_by_scale(x, axis, scale) for axis, scale in zip(axes, ratios, strict=False)]
    resizes += [AxisResize.to_size(x, axis, n) for axis, n in zip(axes, lengths, strict=False)]
    if lengths and keep_aspect_ratio_policy != "stretch":
        resizes = _in_proportion(resizes, least=keep_aspect_ratio_policy == "not_larger")
    if coordinate_transformation_mode == "tf_crop_and_resize":
        resizes = _cropped(resizes, roi)
    filtering = bool(antialias), bool(exclude_outside), cubic_coeff_a, extrapolation_value
    sampler = Sampler(mode, coordinate_transformation_mode, nearest_mode, *filtering)
    return resample(x, resizes, sampler)


@converts("Resize", since=10, mode=_OLD_MODES)
@converts("Upsample", since=9, mode=_OLD_MODES)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    return upsample_7(x, scales=jl.known(scales), mode=mode)


@converts("Upsample", since=7, mode=_OLD_MODES)
def upsample_7(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    """Nearest mode rounds down on an axis that grows, and up on one that shrinks."""
    if len(scales) != x.ndim:
        raise ArgumentError(f"shape {x.shape} needs {x.ndim} scales, not {len(scales)}")
    resizes = [_by_scale(x, axis, scale) for axis, scale in enumerate(scales)]
    x = resample(x, [s for s in resizes if s.up < s.down], Sampler(mode, "asymmetric", "ceil"))
    return resample(x, [s for s in resizes if s.up > s.down], Sampler(mode, "asymmetric", "floor"))


def _by_scale(x: Value, axis: int, scale: Any) -> AxisResize:
    """Exporters write a target size as the scale `size / length`. Keep that size symbolic."""
    if isinstance(scale, jl.Scalar):
        length = jl.cast(x.shape[axis], "float32")
        size: Any = jl.cast(jl.round(length * scale), "int64")
        if jl.cast(size, "float32") / length == scale:
            return AxisResize.to_size(x, axis, jl.known(jl.vector([size]))[0])
    return AxisResize.by_scale(x, axis, float(scale))


def _in_proportion(axes: list[AxisResize], least: bool) -> list[AxisResize]:
    """Give all axes the least or the greatest of their scales, with sizes rounded half up."""
    up, down = axes[0].up, axes[0].down
    for s in axes[1:]:
        if (s.up * down < up * s.down) == least:
            up, down = s.up, s.down
    return [replace(s, new=(2 * s.old * up + down) // (2 * down), up=up, down=down) for s in axes]


def _cropped(resizes: list[AxisResize], roi: Value | None) -> list[AxisResize]:
    count = len(resizes)
    if roi is None or roi.shape != (2 * count,):
        raise ArgumentError(f"tf_crop_and_resize needs a roi of {count} starts and {count} ends")
    ends = jl.cast(roi, "float64")
    return [replace(s, crop=(ends[i], ends[count + i])) for i, s in enumerate(resizes)]
