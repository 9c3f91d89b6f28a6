"""Converters for DFT, STFT and MelWeightMatrix.

A signal's last axis holds its real part, or its real and imaginary parts. The window functions have
no converters: they are inlined from the standard's function bodies.
"""

from __future__ import annotations

from collections.abc import Callable

import jitnet.lang as jl
from jitnet.errors import ArgumentError, AxisError, ShapeError
from jitnet.graph.ops.operands import ELEMENT_TYPES, number, single
from jitnet.graph.ops.registry import converts
from jitnet.kernels import fourier
from jitnet.kernels.movement import expand_dims, stack, unstack
from jitnet.lang import Complex, Scalar, Value

_TRANSFORMS: dict[tuple[bool, bool], Callable[..., Value | Complex]] = {
    (False, False): fourier.fft,
    (False, True): fourier.rfft,
    (True, False): fourier.ifft,
    (True, True): fourier.irfft,
}
"""Keyed by (inverse, onesided)."""


def _transformed(x: Value, length: int | None, axis: int, inverse: int, onesided: int) -> Value:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal's last axis holds 1 or 2 parts, but the shape is {x.shape}")
    if (axis := jl.normalize_axis(axis, x.ndim)) == x.ndim - 1:
        raise AxisError(f"the last axis of {x.shape} holds the parts, and cannot be transformed")
    parts = unstack(x, -1)
    signal = Complex(*parts) if len(parts) == 2 else parts[0]
    y = _TRANSFORMS[bool(inverse), bool(onesided)](signal, length, axis)
    return jl.cast(stack([y.real, y.imag] if isinstance(y, Complex) else [y], -1), x.dtype)


@converts("DFT", since=17)
def dft_by_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return _transformed(x, None if length is None else number(length), axis, inverse, onesided)


@converts("DFT", since=20)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = -2 if axis is None else number(axis)
    return dft_by_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


@converts("STFT", since=17)
def short_time_transform(
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if x.ndim not in (2, 3):  # exporters leave out a real signal's last axis
        raise ShapeError(f"expected a signal (batch, samples, parts), but got {x.shape}")
    x = x if x.ndim == 3 else expand_dims(x, -1)
    (batch, samples, parts), step = x.shape, number(frame_step)
    length = samples if window is None else window.size
    length = length if frame_length is None else number(frame_length)
    if window is not None and window.shape != (length,):
        raise ShapeError(f"frames of {length} samples do not fit a window of shape {window.shape}")
    if step < 1 or length > samples:
        raise ArgumentError(f"{samples} samples have no frames of {length} at a step of {step}")

    def framed(n: Scalar, frame: Scalar, i: Scalar, part: Scalar) -> Scalar:
        sample = x[n, frame * step + i, part]
        return sample if window is None else sample * window[i]

    frames = jl.compute((batch, (samples - length) // step + 1, length, parts), framed)
    return _transformed(frames, None, 2, inverse=0, onesided=onesided)


@converts("MelWeightMatrix", since=17, output_datatype=ELEMENT_TYPES)
def mel_weight_matrix(
    bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    count, size = number(bands), number(length)
    first, last = (jl.log1p(jl.cast(single(hertz), "float64") / 700) for hertz in (low, high))

    def corner(k: Scalar) -> Scalar:
        """The bin at which triangle `k` starts. The corners are evenly spaced in mels."""
        hertz = 700 * jl.expm1(first[()] + k * (last[()] - first[()]) / (count + 2))
        position: Scalar = (size + 1) * hertz / single(rate)[()]
        return jl.floor(position)

    corners = jl.compute(count + 2, corner)

    def weight(i: Scalar, band: Scalar) -> Scalar:
        left, peak, right = (corners[band + k] for k in range(3))
        ramp = jl.where(i < peak, (i - left) / (peak - left), (right - i) / (right - peak))
        return jl.where(i == peak, 1, jl.where((left < i) & (i < right), ramp, 0))

    return jl.compute((size // 2 + 1, count), weight, ELEMENT_TYPES[output_datatype])
