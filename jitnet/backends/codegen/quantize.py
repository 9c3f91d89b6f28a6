"""Matches quantization by a constant scale, for an intrinsic that needs no division."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, INT32, is_integer
from jitnet.compiler.ir.expr import Apply, Const, Expr

_SCALES = 2.0**-60, 2.0**60  # for which no step of the intrinsic underflows or overflows
_LARGEST = 1 << 16
_ERROR = 2.0**-45  # bounds the relative error of the intrinsic's quotient, before it is rounded


class Quantization(NamedTuple):
    """`clip(round(value / scale) + zero, low, high)`, converted to an integer."""

    value: Expr
    scale: float
    zero: int
    low: int
    high: int


def as_quantization(expr: Expr) -> Quantization | None:
    """Matches `expr`, if the intrinsic gives the same bits."""
    match expr:
        case Apply("cast", (Apply("minimum", (Apply("maximum", (moved, low)), high)),), dtype):
            if not (is_integer(dtype) and (dtype == INT32 or dtype.itemsize < 4)):
                return None
        case _:
            return None
    match moved:
        case Apply("add", (Apply("round", (Apply("div", (value, Const(value=scale))),)), zero)):
            ends = [x.value for x in (zero, low, high) if isinstance(x, Const)]
            are_whole = len(ends) == 3 and all(abs(x) <= _LARGEST and x == int(x) for x in ends)
            is_usual = value.dtype == FLOAT32 and _SCALES[0] < scale < _SCALES[1]
            if are_whole and is_usual and ends[1] <= ends[2]:
                found = Quantization(value, scale, *map(int, ends))
                return found if _is_exact(*found[1:]) else None
    return None


@functools.lru_cache(1024)
def _is_exact(scale: float, zero: int, low: int, high: int) -> bool:
    """Whether no float32's quotient is so near to a rounding boundary that `_ERROR` could cross it.

    The boundaries that matter lie halfway between a tie, `k + 0.5`, and the float32 on either side.
    """
    ties = np.arange(low - zero - 1, high - zero + 1, dtype=np.float32) + 0.5
    sides = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    dividends = (np.array(sides, np.float64) + ties) / 2 * scale  # exact, in 49 bits
    return bool((abs(dividends.astype(np.float32) / dividends - 1) > _ERROR).all())
