"""The intrinsic that quantizes by a constant scale. A division would bound int8 layers."""

from __future__ import annotations

import numpy as np

from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.vectors import Vector

_ROUNDER = 1.5 * 2**23  # adding it leaves a small number's nearest integer in the low bits


@intrinsic(lambda value, *_: value.type._replace(dtype="i32"))
def quantize(_: TileType, value: Argument, bits: Argument, *ends: Argument) -> list[Vector]:
    """`quantize(x, bits, zero, low, high)`: `i32(clip(rint(x / scale) + zero, low, high))`.

    The scale is given by its bits. Its reciprocal is split into two float32s, so that a product and
    an FMA give the quotient to 46 bits. They need a finite `x`, and so it is clipped first.
    """
    scale, (zero, low, high) = np.int32(bits.literal).view(np.float32), (x.literal for x in ends)
    least, most = (float(np.float32(end - zero) * scale) for end in (low, high))
    head, offset = float(np.float32(1) / scale), int(np.float32(_ROUNDER).view(np.int32))
    tail = 1 / float(scale) - head

    def row(x: Vector) -> Vector:
        above = (x > least).select(x, least)  # which NaN is not
        clipped = (above < most).select(above, most)
        code = (clipped.fma(head, clipped * tail) + _ROUNDER).bitcast("i32") + (zero - offset)
        return x.compare("==", x).select(code, 0) if low else code  # NaN is cast to zero

    return [row(x) for x in value.rows]
