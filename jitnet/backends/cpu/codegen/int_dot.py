"""Integer GEMMs with dot-product instructions.

Four bytes or two int16s that are adjacent along K form a 32-bit word, and an instruction adds the
dot product of two words to an int32. One is used only for operands on which it cannot saturate.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import INT8, INT16, INT32, UINT8, DType
from jitnet.compiler.ir.expr import ONE, ZERO, Expr, Load, Reduce, Var, const
from jitnet.compiler.ir.kernel import Buffer
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.value_ranges import Range, contains, range_of, value_range
from jitnet.compiler.target import Operand, Repacking

WORDS = Buffer(-2, INT32)
"""A's memory, read as packed words."""

_U8, _I8, _I16 = map(range_of, (UINT8, INT8, INT16))


class Dot(NamedTuple):
    """A dot-product intrinsic, and the ranges of the two operands for which it is exact."""

    name: str
    left: Range
    right: Range
    feature: str = ""
    vector_bytes: int = 0


_BYTE_DOTS = (
    Dot("vpdpbusd512", _U8, _I8, "avx512vnni", 64),
    Dot("vpdpbusd256", _U8, _I8, "avxvnni", 32),
    Dot("pmaddubsw512", _U8, (-64, 64), "avx512bw", 64),
    Dot("pmaddubsw512", (0, 127), _I8, "avx512bw", 64),
    Dot("pmaddubsw256", _U8, (-64, 64), "avx2", 32),
    Dot("pmaddubsw256", (0, 127), _I8, "avx2", 32),
    Dot("sdot", _I8, _I8, "dotprod", 16),
    Dot("udot", _U8, _U8, "dotprod", 16),
    Dot("usdot", _U8, _I8, "i8mm", 16),
)
_PAIR_DOT = Dot("dot2_i16", _I16, _I16)


class Words(NamedTuple):
    """A GEMM over packed words."""

    gemm: Contraction
    dot: Dot
    is_swapped: bool
    """Whether B is the instruction's left operand."""
    lanes: int
    """The elements in a word."""


def byte_dot(a: Range, b: Range, target: Target) -> tuple[Dot, bool] | None:
    """The target's best instruction for bytes in these ranges, and whether it takes B first."""
    for dot in _BYTE_DOTS:
        if dot.vector_bytes == target.vector_bytes and target.has(dot.feature):
            for left, right, is_swapped in (a, b, False), (b, a, True):
                if contains(dot.left, left) and contains(dot.right, right):
                    return dot, is_swapped
    return None


def applies(gemm: Contraction) -> bool:
    """Whether the GEMM accumulates in int32, and both operands fit in int16."""
    if gemm.reduction.dtype != INT32 or build.unwidened(gemm.a).dtype not in (INT8, UINT8, INT16):
        return False
    return contains(_I16, value_range(gemm.b))


def repacking(gemm: Contraction, a: Operand, target: Target) -> Repacking | None:
    """The copy of A that makes its elements form words, or None if they already do."""
    load, offset, inner, *_ = a
    is_dense = polynomials.stride(offset, inner) is ONE and inner not in load.mask.free
    is_aligned = load.dtype == INT16 or index.is_multiple(sub(offset, inner), 4)
    if is_dense and is_aligned and load.dtype == _element_type(gemm, inner, target):
        return None
    last = [inner, *(axis for axis in gemm.k if axis in load.index[1:])][-1]
    if index.is_multiple(inner.extent, 2) and not index.is_multiple(last.extent, 2):
        return Repacking(INT16, inner)  # 3 channels cannot be paired, but kernel offsets may
    return Repacking(_element_type(gemm, last, target))


def _element_type(gemm: Contraction, inner: Var, target: Target) -> DType:
    """The narrowest dtype for A's elements, if they are packed along `inner`."""
    dtype = build.unwidened(gemm.a).dtype
    has_dot = byte_dot(range_of(dtype), value_range(gemm.b), target)
    fills_words = index.is_multiple(inner.extent, 4) and trip_count(gemm.k) > 4  # two or more
    return dtype if has_dot and fills_words else INT16


def as_words(gemm: Contraction, target: Target) -> Words | None:
    """The same GEMM over packed words, if A's layout allows reading it so."""
    load, inner = build.unwidened(gemm.a), gemm.k[-1]
    if not (applies(gemm) and isinstance(load, Load)) or inner in load.mask.free:
        return None
    is_dense = polynomials.stride(load.index[0], inner) is ONE
    if not is_dense or load.dtype != _element_type(gemm, inner, target):
        return None
    lanes = INT32.itemsize // load.dtype.itemsize
    count, spare = polynomials.divide(inner.extent, const(lanes))
    step = index.variable(count)
    [offset] = substitute(load.index, {inner: mul(step, lanes)})
    word, misaligned = polynomials.divide(offset, const(lanes))
    k = tuple(var for var in (*gemm.k[:-1], step) if isinstance(var, Var))
    if spare is not ZERO or misaligned is not ZERO or not k:
        return None
    a = Load(WORDS, (word,), load.mask)
    b = _joined([substitute([gemm.b], {inner: add(mul(step, lanes), n)})[0] for n in range(lanes)])
    words = replace(gemm, reduction=Reduce("add", k, build.apply("mul", a, b)), a=a, b=b)
    found = byte_dot(range_of(load.dtype), value_range(gemm.b), target)
    return Words(words, *(found or (_PAIR_DOT, False)), lanes)


def _joined(parts: list[Expr]) -> Expr:
    """Packs the low bits of `parts` into one word, little-endian."""
    bits = 32 // len(parts)
    fields = (
        build.apply(
            "shl", build.apply("and", part, const(2**bits - 1, INT32)), const(n * bits, INT32)
        )
        for n, part in enumerate(parts)
    )
    return build.combine("or", fields)
