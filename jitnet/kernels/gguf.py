"""Dequantization of GGUF block formats. A decoder takes a uint8 matrix with one block per row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels.indexing import take
from jitnet.kernels.movement import concatenate, repeat, reshape, swapaxes
from jitnet.kernels.quantization import unpack
from jitnet.lang import Value

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _bytes(x: Value, start: int, count: int) -> Value:
    return jl.compute((x.shape[0], count), lambda block, k: x[block, start + k])


def _float(x: Value, start: int, dtype: str = "float16") -> Value:
    """The little-endian float at byte `start` of each block, as float32."""
    size = jl.as_dtype(dtype).itemsize
    bits = sum(jl.cast(_bytes(x, start + k, 1), f"uint{8 * size}") << 8 * k for k in range(size))
    return jl.cast(jl.bitcast(jl.as_value(bits), dtype), "float32")


def _signed(x: Value, start: int, count: int) -> Value:
    return jl.bitcast(_bytes(x, start, count), "int8")


def _fields(x: Value, start: int, count: int, bits: int, run: int = 1) -> Value:
    """Unpack the bit fields of `count` bytes. In each `run` of bytes, low fields come first."""
    blocks, planes = x.shape[0], 8 // bits
    fields = reshape(unpack(_bytes(x, start, count), bits), (blocks, count // run, run, planes))
    return jl.cast(reshape(swapaxes(fields, 2, 3), (blocks, count * planes)), "int32")


def _scaled(scales: Value, q: Value) -> Value:
    """Multiply each equal-sized group of `q` by its scale."""
    return repeat(scales, q.shape[1] // scales.shape[1], axis=1) * q


def _nonlinear(q: Value) -> Value:
    return take(jl.constant(_NONLINEAR, "float32"), q)


def _five_bits(x: Value, start: int) -> Value:
    return _fields(x, start + 4, 16, 4, run=16) | _fields(x, start, 4, 1) << 4


def _q2_k(x: Value) -> Value:
    both, q = _bytes(x, 0, 16), _fields(x, 16, 64, 2, run=32)
    return _scaled(_float(x, 80) * (both & 15), q) - repeat(_float(x, 82) * (both >> 4), 16, 1)


def _q3_k(x: Value) -> Value:
    scales = _fields(x, 96, 8, 4, run=8) | _fields(x, 104, 4, 2, run=4) << 4
    q = _fields(x, 32, 64, 2, run=32) | _fields(x, 0, 32, 1, run=32) << 2
    return _scaled(_float(x, 108) * (scales - 32), q - 4)


def _with_minima(x: Value, q: Value) -> Value:
    """Decode Q4_K or Q5_K, where 12 bytes pack eight scales and eight minima of 6 bits each."""

    def six_bits(start: int, rest: Value) -> Value:
        first = _bytes(x, start, 4)
        return concatenate([first & 63, rest | first >> 6 << 4], axis=1)

    scales, minima = six_bits(4, _bytes(x, 12, 4) & 15), six_bits(8, _bytes(x, 12, 4) >> 4)
    return _scaled(_float(x, 0) * scales, q) - repeat(_float(x, 2) * minima, 32, axis=1)


def _q5_k(x: Value) -> Value:
    return _with_minima(x, _fields(x, 48, 128, 4, run=32) | _fields(x, 16, 32, 1, run=32) << 4)


def _q6_k(x: Value) -> Value:
    q = _fields(x, 0, 128, 4, run=64) | _fields(x, 128, 64, 2, run=32) << 4
    return _scaled(_float(x, 208) * _signed(x, 192, 16), q - 32)


def _iq4_xs(x: Value) -> Value:
    scales = _fields(x, 4, 4, 4) | _fields(x, 2, 2, 2) << 4
    return _scaled(_float(x, 0) * (scales - 32), _nonlinear(_fields(x, 8, 128, 4, run=16)))


def _tq1_0(x: Value) -> Value:
    """Each byte is a fixed-point fraction whose leading base-3 digits are the values."""
    runs = (_bytes(x, 0, 32), 5), (_bytes(x, 32, 16), 5), (_bytes(x, 48, 4), 4)
    shifted = concatenate([run * 3**digit for run, digits in runs for digit in range(digits)], 1)
    return _float(x, 52) * ((jl.cast(shifted, "int32") * 3 >> 8) - 1)


def _float4(q: Value) -> Value:
    sizes = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
    return take(jl.constant([*sizes, *(0 - size for size in sizes)]), q)


def _mxfp4(x: Value) -> Value:
    scales = jl.constant([2.0 ** (code - 128) for code in range(256)])  # 2.0**128 would overflow
    return take(scales, _bytes(x, 0, 1)) * (2 * _float4(_fields(x, 1, 16, 4, run=16)))


def _nvfp4(x: Value) -> Value:
    codes = _bytes(x, 0, 4)
    scales = jl.cast(jl.bitcast(codes & 127, "float8_e4m3fn"), "float32")
    scales = jl.where(codes == 127, 0, jl.where(codes == 255, 480, scales))  # there is no NaN
    return _scaled(scales, _float4(_fields(x, 4, 32, 4, run=8)))


class Format(NamedTuple):
    """A block format: its elements and bytes per block, and its decoder."""

    elements: int
    size: int
    decode: Callable[[Value], Value]


FORMATS = {
    "q1_0": Format(128, 18, lambda x: _float(x, 0) * (2 * _fields(x, 2, 16, 1) - 1)),
    "q2_0": Format(64, 18, lambda x: _float(x, 0) * (_fields(x, 2, 16, 2) - 1)),
    "q4_0": Format(32, 18, lambda x: _float(x, 0) * (_fields(x, 2, 16, 4, 16) - 8)),
    "q4_1": Format(32, 20, lambda x: _float(x, 0) * _fields(x, 4, 16, 4, 16) + _float(x, 2)),
    "q5_0": Format(32, 22, lambda x: _float(x, 0) * (_five_bits(x, 2) - 16)),
    "q5_1": Format(32, 24, lambda x: _float(x, 0) * _five_bits(x, 4) + _float(x, 2)),
    "q8_0": Format(32, 34, lambda x: _float(x, 0) * _signed(x, 2, 32)),
    "q8_1": Format(32, 36, lambda x: _float(x, 0) * _signed(x, 4, 32)),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda x: _with_minima(x, _fields(x, 16, 128, 4, 32))),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda x: _float(x, 0, "float32") * _signed(x, 4, 256)),
    "iq4_nl": Format(32, 18, lambda x: _float(x, 0) * _nonlinear(_fields(x, 2, 16, 4, 16))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda x: _float(x, 64) * (_fields(x, 0, 64, 2, 32) - 1)),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}


@jl.define
def decode_blocks(packed: Value, format: str, shape: Sequence[int]) -> Value:
    """Decode a vector of bytes in one of the `FORMATS` to a float32 tensor of `shape`."""
    elements, size, decode = FORMATS[format]
    if packed.dtype != "uint8":
        raise DTypeError(f"packed blocks are held in uint8, not in {packed.dtype}")
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ArgumentError(f"rows of the shape {list(shape)} are no whole blocks of {elements}")
    blocks = math.prod(shape) // elements
    if packed.shape != (blocks * size,):
        raise ShapeError(f"{blocks} blocks take {blocks * size} bytes, not {packed.shape}")
    return reshape(decode(reshape(packed, (blocks, size))), shape)
