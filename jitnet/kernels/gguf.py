"""The block formats of GGUF files. Each decodes a matrix of bytes with a block in every row."""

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


def _span(x: Value, start: int, count: int) -> Value:
    return jl.compute((x.shape[0], count), lambda block, k: x[block, start + k])


def _number(x: Value, start: int, dtype: str = "float16") -> Value:
    """One little-endian float of each block, in float32."""
    size = jl.as_dtype(dtype).itemsize
    bits = sum(jl.cast(_span(x, start + k, 1), f"uint{8 * size}") << 8 * k for k in range(size))
    return jl.cast(jl.bitcast(jl.as_value(bits), dtype), "float32")


def _signed(x: Value, start: int, count: int) -> Value:
    return jl.bitcast(_span(x, start, count), "int8")


def _fields(x: Value, start: int, count: int, bits: int, run: int = 1) -> Value:
    """The numbers in `count` bytes. Of each `run` of bytes, all the lowest fields come first."""
    blocks, planes = x.shape[0], 8 // bits
    fields = reshape(unpack(_span(x, start, count), bits), (blocks, count // run, run, planes))
    return jl.cast(reshape(swapaxes(fields, 2, 3), (blocks, count * planes)), "int32")


def _scaled(scales: Value, q: Value) -> Value:
    """`q`, with a scale for each of its equal parts."""
    return repeat(scales, q.shape[1] // scales.shape[1], axis=1) * q


def _nonlinear(q: Value) -> Value:
    return take(jl.constant(_NONLINEAR, "float32"), q)


def _five_bits(x: Value, start: int) -> Value:
    return _fields(x, start + 4, 16, 4, run=16) | _fields(x, start, 4, 1) << 4


def _q2_k(x: Value) -> Value:
    both, q = _span(x, 0, 16), _fields(x, 16, 64, 2, run=32)
    return _scaled(_number(x, 80) * (both & 15), q) - repeat(_number(x, 82) * (both >> 4), 16, 1)


def _q3_k(x: Value) -> Value:
    scales = _fields(x, 96, 8, 4, run=8) | _fields(x, 104, 4, 2, run=4) << 4
    q = _fields(x, 32, 64, 2, run=32) | _fields(x, 0, 32, 1, run=32) << 2
    return _scaled(_number(x, 108) * (scales - 32), q - 4)


def _with_minima(x: Value, q: Value) -> Value:
    """Eight scales and eight minima of six bits each share twelve bytes."""

    def six_bits(start: int, rest: Value) -> Value:
        first = _span(x, start, 4)
        return concatenate([first & 63, rest | first >> 6 << 4], axis=1)

    scales, minima = six_bits(4, _span(x, 12, 4) & 15), six_bits(8, _span(x, 12, 4) >> 4)
    return _scaled(_number(x, 0) * scales, q) - repeat(_number(x, 2) * minima, 32, axis=1)


def _q5_k(x: Value) -> Value:
    return _with_minima(x, _fields(x, 48, 128, 4, run=32) | _fields(x, 16, 32, 1, run=32) << 4)


def _q6_k(x: Value) -> Value:
    q = _fields(x, 0, 128, 4, run=64) | _fields(x, 128, 64, 2, run=32) << 4
    return _scaled(_number(x, 208) * _signed(x, 192, 16), q - 32)


def _iq4_xs(x: Value) -> Value:
    scales = _fields(x, 4, 4, 4) | _fields(x, 2, 2, 2) << 4
    return _scaled(_number(x, 0) * (scales - 32), _nonlinear(_fields(x, 8, 128, 4, run=16)))


def _tq1_0(x: Value) -> Value:
    """A byte is a fraction whose first digits in base three are the numbers."""
    runs = (_span(x, 0, 32), 5), (_span(x, 32, 16), 5), (_span(x, 48, 4), 4)
    shifted = concatenate([run * 3**digit for run, digits in runs for digit in range(digits)], 1)
    return _number(x, 52) * ((jl.cast(shifted, "int32") * 3 >> 8) - 1)


def _float4(q: Value) -> Value:
    sizes = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
    return take(jl.constant([*sizes, *(0 - size for size in sizes)]), q)


def _mxfp4(x: Value) -> Value:
    halves = jl.constant([2.0 ** (code - 128) for code in range(256)])  # 2.0**128 would overflow
    return take(halves, _span(x, 0, 1)) * (2 * _float4(_fields(x, 1, 16, 4, run=16)))


def _nvfp4(x: Value) -> Value:
    codes = _span(x, 0, 4)
    scales = jl.cast(jl.bitcast(codes & 127, "float8_e4m3fn"), "float32")
    scales = jl.where(codes == 127, 0, jl.where(codes == 255, 480, scales))  # there is no NaN
    return _scaled(scales, _float4(_fields(x, 4, 32, 4, run=8)))


class Format(NamedTuple):
    """A block's number of elements and of bytes, and how to get the one from the other."""

    elements: int
    size: int
    decode: Callable[[Value], Value]


FORMATS = {
    "q1_0": Format(128, 18, lambda x: _number(x, 0) * (2 * _fields(x, 2, 16, 1) - 1)),
    "q2_0": Format(64, 18, lambda x: _number(x, 0) * (_fields(x, 2, 16, 2) - 1)),
    "q4_0": Format(32, 18, lambda x: _number(x, 0) * (_fields(x, 2, 16, 4, 16) - 8)),
    "q4_1": Format(32, 20, lambda x: _number(x, 0) * _fields(x, 4, 16, 4, 16) + _number(x, 2)),
    "q5_0": Format(32, 22, lambda x: _number(x, 0) * (_five_bits(x, 2) - 16)),
    "q5_1": Format(32, 24, lambda x: _number(x, 0) * _five_bits(x, 4) + _number(x, 2)),
    "q8_0": Format(32, 34, lambda x: _number(x, 0) * _signed(x, 2, 32)),
    "q8_1": Format(32, 36, lambda x: _number(x, 0) * _signed(x, 4, 32)),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda x: _with_minima(x, _fields(x, 16, 128, 4, 32))),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda x: _number(x, 0, "float32") * _signed(x, 4, 256)),
    "iq4_nl": Format(32, 18, lambda x: _number(x, 0) * _nonlinear(_fields(x, 2, 16, 4, 16))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda x: _number(x, 64) * (_fields(x, 0, 64, 2, 32) - 1)),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}


@jl.define
def decode_blocks(packed: Value, format: str, shape: Sequence[int]) -> Value:
    """The float32 tensor of `shape` that a vector of bytes holds in one of the `FORMATS`."""
    elements, size, decode = FORMATS[format]
    if packed.dtype != "uint8":
        raise DTypeError(f"packed blocks are held in uint8, not in {packed.dtype}")
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise ArgumentError(f"rows of the shape {list(shape)} are no whole blocks of {elements}")
    blocks = math.prod(shape) // elements
    if packed.shape != (blocks * size,):
        raise ShapeError(f"{blocks} blocks take {blocks * size} bytes, not {packed.shape}")
    return reshape(decode(reshape(packed, (blocks, size))), shape)
