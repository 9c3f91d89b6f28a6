"""Separable resizing by nearest, linear or cubic interpolation.

Coordinates are exact ratios of integers. So a tie never depends on rounding, sizes stay symbolic,
and nearest upsampling by an integer scale is the plain view `x[o // scale]`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.utils.axes import always_equal, replaced
from jitnet.kernels.utils.precision import widened
from jitnet.kernels.utils.windows import PerAxis, per_axis, spatial_shape
from jitnet.lang import Scalar, Value

Ratio: TypeAlias = tuple[Any, Any]
"""A numerator and a positive denominator."""


@dataclass(frozen=True)
class AxisResize:
    """The resize of one axis from `old` to `new` elements, with the scale `up / down`."""

    axis: int
    old: int
    new: int
    up: int
    down: int
    crop: tuple[Scalar, Scalar] | None = None
    """Where the result starts and ends, as fractions of the input."""

    @classmethod
    def to_size(cls, x: Value, axis: int, size: int) -> AxisResize:
        """Resize to `size` elements."""
        if size < 0 or (x.shape[axis] == 0 and size != 0):
            raise ShapeError(f"cannot resize axis {axis} of shape {x.shape} to {size} elements")
        return cls(axis, x.shape[axis], size, *((size, x.shape[axis]) if size != 0 else (0, 1)))

    @classmethod
    def by_scale(cls, x: Value, axis: int, scale: float) -> AxisResize:
        """Resize by `scale`, taken as the simplest fraction with the same float32 value."""
        if not 0 < scale < jl.inf:
            raise ArgumentError(f"a scale must be positive and finite, not {scale}")
        candidates = (Fraction(float(scale)).limit_denominator(10**n) for n in range(64))
        ratio = next(r for r in candidates if np.float32(float(r)) == np.float32(scale))
        up, down = ratio.as_integer_ratio()
        return cls(axis, x.shape[axis], x.shape[axis] * up // down, up, down)


def _half_pixel(o: Scalar, s: AxisResize) -> Ratio:
    return (2 * o + 1) * s.down - s.up, 2 * s.up


def _symmetric(o: Scalar, s: AxisResize) -> Ratio:
    """The centres of input and output coincide, even where the new size was rounded."""
    return (2 * o + 1 - s.new) * s.down + (s.old - 1) * s.up, 2 * s.up


def _cropped(o: Scalar, s: AxisResize) -> Ratio:
    start, end = s.crop or (0.0, 1.0)
    step, steps = (o, s.new - 1) if s.new > 1 else (1, 2)
    return (start * (steps - step) + end * step) * (s.old - 1), steps


COORDINATES: dict[str, Callable[[Scalar, AxisResize], Ratio]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda o, s: _half_pixel(o, s) if s.new > 1 else (o, 1),
    "align_corners": lambda o, s: (o * (s.old - 1), jl.maximum(s.new - 1, 1)),
    "asymmetric": lambda o, s: (o * s.down, s.up),
    "tf_half_pixel_for_nn": lambda o, s: ((2 * o + 1) * s.down, 2 * s.up),
    "tf_crop_and_resize": _cropped,
}
"""For each coordinate transformation mode, the input coordinate of output index `o`."""


def _ceiling(numerator: Any, denominator: Any) -> Any:
    if jl.is_float(numerator.dtype):
        return -(-numerator // denominator)
    return (numerator + denominator - 1) // denominator


ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "floor": operator.floordiv,
    "ceil": _ceiling,
    "round_prefer_floor": lambda n, d: _ceiling(2 * n - d, 2 * d),
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
}
"""For each nearest mode, rounds a coordinate (numerator, denominator) to an index."""

RADII = {"nearest": 0, "linear": 1, "cubic": 2}
"""The radius of each mode's filter, in samples."""


@dataclass(frozen=True)
class Sampler:
    """The interpolation settings, which follow the attributes of ONNX's Resize."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    antialias: bool = False
    """Whether the filter widens as an axis shrinks."""
    exclude_outside: bool = False
    """Whether taps past an edge are dropped. Otherwise they repeat the edge."""
    cubic_coefficient: float = -0.75
    fill: float = 0.0
    """The extrapolation value, for a crop that extends past the input."""

    def __post_init__(self) -> None:
        for name, table in (("mode", RADII), ("coordinates", COORDINATES), ("rounding", ROUNDINGS)):
            if (choice := getattr(self, name)) not in table:
                raise ArgumentError(f"{name} must be one of {', '.join(table)}, not {choice!r}")

    def weight(self, distance: Scalar) -> Scalar:
        """The filter: a tent, or the cubic of Keys (1981)."""
        d = jl.abs(distance)
        if self.mode == "linear":
            return jl.maximum(1 - d, 0)
        return jl.where(d <= 1, self.near(d), jl.where(d < 2, self.far(d), 0))

    def near(self, d: Scalar) -> Scalar:
        """The cubic at a distance of up to one."""
        a = self.cubic_coefficient
        return ((a + 2) * d - (a + 3)) * d * d + 1

    def far(self, d: Scalar) -> Scalar:
        """The cubic at a distance between one and two."""
        return self.cubic_coefficient * (d - 1) * (d - 2) * (d - 2)


@jl.define
def interpolate(
    x: Value,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    *,
    antialias: bool = False,
) -> Value:
    """`x` with its spatial axes resized to `size` or by `scale_factor`, as in PyTorch."""
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate needs exactly one of size and scale_factor")
    if mode.startswith("nearest") and (align_corners or antialias):
        raise ArgumentError(f"align_corners and antialias do not apply to the mode {mode!r}")
    rank = len(spatial_shape(x))
    if size is None:
        scales = per_axis("scale_factor", scale_factor, rank)
        resizes = [AxisResize.by_scale(x, axis, scale) for axis, scale in enumerate(scales, 2)]
    else:
        sizes = per_axis("size", size, rank, least=0)
        resizes = [AxisResize.to_size(x, axis, new) for axis, new in enumerate(sizes, 2)]
    if mode == "nearest":
        return resample(x, resizes, Sampler(coordinates="asymmetric", rounding="floor"))
    if mode == "nearest-exact":
        return resample(x, resizes, Sampler(rounding="round_prefer_ceil"))
    sampler = Sampler(
        mode.removeprefix("bi").removeprefix("tri"),
        "align_corners" if align_corners else "half_pixel",
        antialias=antialias,
        exclude_outside=antialias,
        cubic_coefficient=-0.5 if antialias else -0.75,
    )
    return resample(x, resizes, sampler)


@jl.define
def resample(x: Value, resizes: Sequence[AxisResize], sampler: Sampler) -> Value:
    """Apply each of `resizes`. Integers are interpolated as floats, and then rounded."""
    resizes = [s for s in resizes if s.crop is not None or not always_equal(s.up, s.down)]
    exact = sampler.mode == "nearest" or not resizes
    y = x if exact else widened(x)
    for resize in reversed(resizes):  # the last axis vectorizes worst, so do it while small
        y = (_nearest if exact else _filtered)(y, resize, sampler)
    for resize in resizes:
        y = y if resize.crop is None else _filled_outside(y, resize, sampler.fill)
    if not exact and not jl.is_float(x.dtype):
        y = jl.clip(jl.round(y), *map(float, jl.limits(x.dtype)))
    return jl.cast(y, x.dtype)


def _along(x: Value, resize: AxisResize, process: Callable[..., Scalar]) -> Value:
    """Compute `process(o, read)` along the resized axis, where `read(i)` clamps `i`."""
    axis = resize.axis

    def element(*index: Scalar) -> Scalar:
        def read(i: Scalar) -> Scalar:
            return x[replaced(index, axis, jl.clip(i, 0, resize.old - 1))]

        return process(index[axis], read) if resize.new != 0 else jl.cast(0, x.dtype)

    return jl.compute(replaced(x.shape, axis, resize.new), element)


def _nearest(x: Value, resize: AxisResize, sampler: Sampler) -> Value:
    source, rounded = COORDINATES[sampler.coordinates], ROUNDINGS[sampler.rounding]
    return _along(x, resize, lambda o, read: read(jl.cast(rounded(*source(o, resize)), "int64")))


def _filtered(x: Value, resize: AxisResize, sampler: Sampler) -> Value:
    if resize.new == 0:
        return _nearest(x, resize, sampler)
    radius, widen = RADII[sampler.mode], sampler.antialias and resize.up < resize.down
    support = (radius * resize.down + resize.up - 1) // resize.up if widen else radius
    source = COORDINATES[sampler.coordinates]

    def sample(o: Scalar, tap: Any) -> Any:
        return jl.cast(operator.floordiv(*source(o, resize)), "int64") + tap + 1 - support

    def weigh(tap: Scalar, o: Scalar) -> Scalar:
        (numerator, denominator), i = source(o, resize), sample(o, tap)
        distance = jl.cast(numerator - i * denominator, x.dtype) / denominator
        weight = sampler.weight(distance * resize.up / resize.down if widen else distance)
        inside = (i >= 0) & (i < resize.old)
        return jl.where(inside, weight, 0) if sampler.exclude_outside else weight

    def total(term: Callable[[Any], Scalar]) -> Scalar:
        if widen:
            return jl.sum(term(tap) for tap in jl.range(2 * support))
        return functools.reduce(operator.add, map(term, range(2 * support)))

    weights = raw = jl.compute((2 * support, resize.new), weigh)
    if widen or sampler.exclude_outside:
        weights = raw / jl.compute(resize.new, lambda o: total(lambda tap: raw[tap, o]))
    return _along(x, resize, lambda o, read: total(lambda t: weights[t, o] * read(sample(o, t))))


def _filled_outside(x: Value, resize: AxisResize, fill: float) -> Value:
    def process(*index: Scalar) -> Scalar:
        numerator, denominator = _cropped(index[resize.axis], resize)
        inside = (numerator >= 0) & (numerator <= (resize.old - 1) * denominator)
        element: Scalar = jl.where(inside, x[index], jl.cast(fill, x.dtype))
        return element

    return jl.compute(x.shape, process)
