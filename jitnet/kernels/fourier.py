"""Fast Fourier transforms of any length, in O(n log n).

Mixed-radix Stockham FFT: each stage multiplies by a small DFT matrix, which runs as a contraction.
A length with a large prime factor uses Bluestein's algorithm. The twiddle factors depend on the
length, so the trace is specialized on it; all other axes may stay symbolic.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels.movement import moveaxis, narrow, reshape, stack, unstack
from jitnet.kernels.utils.axes import integers
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Complex, Scalar, Value

_RADIX = 32
"""Small primes are multiplied into radices up to this size."""
_LARGEST_PRIME = 127
"""The largest prime that gets its own DFT matrix, whose cost per element grows with the radix."""
_EXPONENTS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""For each norm, the power of the length that divides the forward transform."""


@jl.define
def fft(
    x: Value | Complex, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Complex:
    """The discrete Fourier transform along `axis`, of `x` cut or zero-padded to `n` elements."""
    signal = _packed(x, n, axis)
    return _unpacked(_transform(signal, -1), axis, _scale(signal.shape[1], norm, inverse=False))


@jl.define
def ifft(
    x: Value | Complex, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Complex:
    """The inverse of `fft`."""
    spectrum = _packed(x, n, axis)
    return _unpacked(_transform(spectrum, 1), axis, _scale(spectrum.shape[1], norm, inverse=True))


@jl.define
def rfft(
    x: Value | Complex, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Complex:
    """The first `n // 2 + 1` elements of the `fft` of a real `x`; the rest are their conjugates."""
    if isinstance(x, Complex):
        raise DTypeError(f"rfft takes real numbers, not {x.dtype}; use fft")
    return fft(x, n, axis, norm).map(lambda part: narrow(part, axis, 0, part.shape[axis] // 2 + 1))


@jl.define
def irfft(
    x: Value | Complex, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Value:
    """The real signal of `n` elements whose `rfft` is `x`. By default `n` is even."""
    length = _length(2 * (x.shape[jl.normalize_axis(axis, x.ndim)] - 1) if n is None else n)
    half = _packed(x, length // 2 + 1, axis)

    def doubled(part: Scalar, k: Scalar, *rest: Scalar) -> Scalar:
        """An element and its conjugate mirror contribute equally to the real part."""
        return half[part, k, *rest] * jl.where((k == 0) | (2 * k == length), 1, 2)

    signal = _transform(_resized(jl.compute(half.shape, doubled), length), 1)
    result: Value = _unpacked(signal, axis, _scale(length, norm, inverse=True)).real
    return result


def _length(n: Any) -> int:
    [length] = map(int, integers([n], "n"))
    if length < 1:
        raise ShapeError(f"a Fourier transform needs at least one element, not {length}")
    return length


def _scale(length: int, norm: str | None, inverse: bool) -> float:
    if (exponent := _EXPONENTS.get("backward" if norm is None else norm)) is None:
        raise ArgumentError(f"norm must be one of {', '.join(_EXPONENTS)}, not {norm!r}")
    return math.pow(length, exponent - 1 if inverse else -exponent)


def _packed(x: Value | Complex, n: int | None, axis: int) -> Value:
    """Rearrange `x` as (1 or 2 parts, `n` elements along `axis`, *other axes)."""
    parts = [x.real, x.imag] if isinstance(x, Complex) else [x]
    signal = stack([moveaxis(widened(part), axis, 0) for part in parts])
    return _resized(signal, _length(signal.shape[1] if n is None else n))


def _unpacked(signal: Value, axis: int, scale: float) -> Complex:
    return Complex(*(moveaxis(part, 0, axis) * scale for part in unstack(signal)))


def _resized(signal: Value, length: int) -> Value:
    """Truncate or zero-pad `signal` to `length`."""
    parts, _, *others = signal.shape
    return jl.compute((parts, length, *others), lambda *index: jl.load(signal, index))


def _transform(signal: Value, sign: int) -> Value:
    """For each k, the sum of `signal[:, j] * exp(sign * 2j * pi * j * k / length)` over j."""
    _, length, *others = signal.shape
    radices = _radices(length)
    if max(radices) > _LARGEST_PRIME:
        return _bluestein(signal, sign)
    for radix in radices:
        signal = _stage(signal, radix, sign)
    return reshape(signal, (2, length, *others))


def _stage(signal: Value, radix: int, sign: int) -> Value:
    """One Stockham stage, from (parts, radix * rest, ...) to (2, rest, radix, ...).

    A transform over `rest` remains. The new axis is the lowest frequency digit not yet computed, so
    after the last stage the digits are in order, with no bit reversal.
    """
    parts, length, *others = signal.shape
    rest, digits = length // radix, np.arange(radix)
    roots = _roots(sign * np.outer(digits, digits), radix)
    matrix = jl.constant([[roots.real, -roots.imag], [roots.imag, roots.real]], signal.dtype)

    def butterfly(part: Scalar, j: Scalar, k: Scalar, *at: Scalar) -> Scalar:
        return jl.sum(
            matrix[part, source, k, i] * signal[source, i * rest + j, *at]
            for source in jl.range(parts)
            for i in jl.range(radix)
        )

    mixed = jl.compute((2, rest, radix, *others), butterfly)
    if rest == 1:
        return mixed
    return _times(mixed, _constant(_roots(sign * np.outer(np.arange(rest), digits), length), mixed))


def _bluestein(signal: Value, sign: int) -> Value:
    """Bluestein's algorithm: a convolution, as `2 * j * k == j**2 + k**2 - (k - j)**2`."""
    length = signal.shape[1]
    chirp = _roots(sign * np.arange(length) ** 2, 2 * length)
    padded = next(filter(_is_smooth, itertools.count(2 * length - 1)))
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj() / padded
    response, weights = _transform(_constant(taps, signal), -1), _constant(chirp, signal)
    spectrum = _transform(_resized(_times(signal, weights), padded), -1)
    return _times(_resized(_transform(_times(spectrum, response), 1), length), weights)


def _times(signal: Value, weights: Value) -> Value:
    """Complex multiplication by `weights`, which has the leading axes of `signal`."""

    def process(part: Scalar, *index: Scalar) -> Scalar:
        real, imag = (weights[k, *index[: weights.ndim - 1]] for k in (0, 1))
        other = jl.load(signal, (1 - part, *index)) * imag
        return jl.load(signal, (part, *index)) * real + jl.where(part == 0, -other, other)

    return jl.compute((2, *signal.shape[1:]), process)


def _constant(numbers: NDArray[Any], like: Value) -> Value:
    return jl.constant([numbers.real, numbers.imag], like.dtype)


def _roots(steps: NDArray[Any], period: int) -> NDArray[Any]:
    """`exp(2j * pi * steps / period)`, exact at multiples of a right angle."""
    quarters, remainder = np.divmod(4 * steps, period)
    quadrant = np.array([1, 1j, -1, -1j])[quarters % 4]
    return np.asarray(quadrant * np.exp(0.5j * np.pi * remainder / period))


def _prime_factors(number: int) -> list[int]:
    factors = []
    for prime in range(2, math.isqrt(number) + 1):
        while number % prime == 0:
            factors.append(prime)
            number //= prime
    return [*factors, number] if number > 1 else factors


def _is_smooth(number: int) -> bool:
    """Whether `number` is 5-smooth, that is, divides a high power of 2 * 3 * 5."""
    return pow(2 * 3 * 5, number.bit_length(), number) == 0


def _radices(length: int) -> Sequence[int]:
    """Split `length` greedily into the fewest balanced radices, each small or prime."""
    primes, count = _prime_factors(length), 1
    while True:
        radices = [1] * count
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= _RADIX or radix in primes for radix in radices):
            return radices
        count += 1
