"""Initial weights that take more than a plain draw: truncated normal, orthogonal and Dirac."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.kernels.contractions import matmul
from jitnet.kernels.movement import narrow, pad, transpose
from jitnet.kernels.utils.precision import element
from jitnet.lang import Operand, Scalar, Value

_FLOAT64 = jl.as_dtype("float64")
_NEWTON_STEPS = 5
_TINY = 1e-300
_BLOCK = 64  # rows that Gram-Schmidt takes one by one, between its GEMMs


@jl.define
def truncated_normal(
    key: Value,
    count: int,
    dtype: DTypeLike,
    mean: Operand,
    std: Operand,
    low: Operand,
    high: Operand,
) -> Value:
    """`count` samples of a normal distribution restricted to [low, high], by inverse transform."""
    centre, spread, least, most = (element(x, _FLOAT64) for x in (mean, std, low, high))
    start, stop = (least - centre) / spread, (most - centre) / spread

    def process(i: Scalar) -> Scalar:
        share = jl.cast(jl.random(key, i), _FLOAT64) + 2.0**-25  # never 0 or 1
        # A probability near one has lost its digits, so use the tail that is the smaller.
        below = _cdf(start) * (1 - share) + _cdf(stop) * share
        above = _cdf(-start) * (1 - share) + _cdf(-stop) * share
        z = _quantile(jl.maximum(jl.minimum(below, above), _TINY))
        return jl.clip(centre + spread * jl.where(below < above, z, -z), least, most)

    return jl.compute(count, process, dtype)


def _cdf(z: Scalar) -> Scalar:
    return jl.erfc(z * -math.sqrt(0.5)) / 2


def _quantile(p: Scalar) -> Scalar:
    """Invert `_cdf` for `p <= 0.5`. Its logarithm is concave, so Newton's method converges."""

    def step(_: Scalar, z: Scalar) -> Scalar:
        density = jl.exp(z * z * -0.5) / math.sqrt(math.tau)
        return z - jl.log(_cdf(z) / p) * _cdf(z) / density

    z: Scalar = jl.fold(_NEWTON_STEPS, -jl.sqrt(-2 * jl.log(p)), step)
    return z


@jl.define
def orthonormalized(x: Value) -> Value:
    """The rows of `x` made orthonormal, or its columns if those are fewer, in float64.

    This is the Q of a QR decomposition whose R has a positive diagonal, by block Gram-Schmidt.
    """
    rows, width = x.shape
    if rows > width:
        return transpose(orthonormalized(transpose(x)))
    blocks = (rows + _BLOCK - 1) // _BLOCK
    padded = pad(jl.cast(x, _FLOAT64), [(0, blocks * _BLOCK - rows), (0, 0)])

    def add_block(k: Scalar, basis: Value) -> Value:
        """`basis` has the rows that are done, and zeros after them."""
        block = jl.compute((_BLOCK, width), lambda i, j: jl.load(padded, (k * _BLOCK + i, j)))
        for _ in range(2):  # the second pass removes the rounding errors of the first
            block = block - matmul(matmul(block, transpose(basis)), basis)
        block = jl.loop(_BLOCK, block, _project_out)
        return jl.compute(
            basis.shape, lambda i, j: basis[i, j] + jl.load(block, (i - k * _BLOCK, j))
        )

    basis = jl.loop(blocks, jl.compute(padded.shape, lambda i, j: 0, _FLOAT64), add_block)
    return narrow(basis, 0, 0, rows)


def _project_out(k: Scalar, block: Value) -> Value:
    """One step of modified Gram-Schmidt: normalize row `k`, and remove it from the later rows."""
    rows, width = block.shape
    dots = jl.compute(rows, lambda i: jl.sum(block[i, j] * block[k, j] for j in jl.range(width)))

    def process(i: Scalar, j: Scalar) -> Scalar:
        square = jl.maximum(dots[k], _TINY)  # a row of padding stays zero
        factor = jl.where(i == k, jl.rsqrt(square), jl.where(i > k, -dots[i] / square, 0))
        return jl.where(i == k, 0, block[i, j]) + factor * block[k, j]

    return jl.compute(block.shape, process)


@jl.define
def dirac(weight: Value, groups: int) -> Value:
    """A convolution's weight that copies each group's first input channels to its first outputs."""
    filters, _, *kernel = weight.shape

    def process(f: Scalar, c: Scalar, *tap: Scalar) -> Scalar:
        is_one = f % (filters // groups or 1) == c
        for position, size in zip(tap, kernel, strict=True):
            is_one &= position == size // 2
        return is_one

    return jl.compute(weight.shape, process, weight.dtype)
