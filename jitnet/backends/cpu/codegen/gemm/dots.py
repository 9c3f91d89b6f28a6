"""GEMMs with dot-product instructions.

Four bytes, two int16s or two bfloat16s that are adjacent along K form a 32-bit word, and an
instruction adds the dot product of two words to an int32 or a float32. A word has the accumulator's
dtype. An instruction is used only for operands on which it cannot saturate.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from jitnet.compiler.ir.expr import ONE, ZERO, Expr, Load, Reduce, Source, Var, const
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.value_ranges import Range, contains, range_of, value_range
from jitnet.compiler.target import Operand, Repacking

_A_SERIAL, _B_SERIAL = -2, -3  # of the buffers that view an operand's memory as words
_U8, _I8, _I16 = map(range_of, (UINT8, INT8, INT16))


class Dot(NamedTuple):
    """A dot-product intrinsic for bytes, and the ranges of the operands for which it is exact."""

    name: str
    left: Range
    right: Range
    feature: str
    vector_bytes: int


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
_PAIR_DOTS = {INT32: "dot2_i16", FLOAT32: "vdpbf16ps"}
MATRIX_FORMS = {"sdot": "smmla", "udot": "ummla", "usdot": "usmmla"}
"""With i8mm: the instructions that take two words from each of two rows and two columns."""


class Words(NamedTuple):
    """A GEMM over packed words."""

    gemm: Contraction
    dot: str
    is_swapped: bool
    """Whether B is the instruction's left operand."""
    lanes: int
    """The elements in a word."""
    views: dict[Buffer, Source]
    """The buffers that read an operand's memory as words."""


def byte_dot(a: Range, b: Range, target: Target) -> tuple[str, bool] | None:
    """The target's best instruction for bytes in these ranges, and whether it takes B first."""
    for dot in _BYTE_DOTS:
        if dot.vector_bytes == target.vector_bytes and target.has(dot.feature):
            for left, right, is_swapped in (a, b, False), (b, a, True):
                if contains(dot.left, left) and contains(dot.right, right):
                    return dot.name, is_swapped
    return None


def applies(gemm: Contraction, target: Target) -> bool:
    """Whether the GEMM sums integers that fit in int16 into int32, or bfloat16s into float32."""
    a, b = build.unwidened(gemm.a), build.unwidened(gemm.b)
    if gemm.reduction.dtype == INT32:
        return a.dtype in (INT8, UINT8, INT16) and contains(_I16, value_range(gemm.b))
    if gemm.reduction.dtype != FLOAT32 or not a.dtype.name == b.dtype.name == "bfloat16":
        return False
    # Only AMD has SSE4a. Intel's cores issue the instruction more slowly than two FMAs.
    is_fast = target.has("avx512bf16") and target.has("sse4a")
    has_pairs = any(index.is_multiple(var.extent, 2) for var in gemm.k) and trip_count(gemm.k) > 2
    return is_fast and has_pairs and isinstance(a, Load) and not gemm.is_encoded


def repacking(gemm: Contraction, a: Operand, target: Target) -> Repacking | None:
    """The copy of A that makes its elements form words, or None if they already do."""
    load, offset, inner, *_ = a
    is_dense = polynomials.stride(offset, inner) is ONE and inner not in load.mask.free
    is_aligned = index.is_multiple(sub(offset, inner), INT32.itemsize // load.dtype.itemsize)
    is_aligned |= load.dtype == INT16  # which gains nothing from a copy if K is odd
    if is_dense and is_aligned and load.dtype == _element_type(gemm, inner, target):
        return None
    last = [inner, *(axis for axis in gemm.k if axis in load.index[1:])][-1]
    if index.is_multiple(inner.extent, 2) and not index.is_multiple(last.extent, 2):
        return Repacking(_pair_type(gemm), inner)  # 3 channels cannot be paired, but taps may
    return Repacking(_element_type(gemm, last, target))


def _pair_type(gemm: Contraction) -> DType:
    return INT16 if gemm.reduction.dtype == INT32 else build.unwidened(gemm.a).dtype


def _element_type(gemm: Contraction, inner: Var, target: Target) -> DType:
    """The narrowest dtype for A's elements, if they are packed along `inner`."""
    dtype = build.unwidened(gemm.a).dtype
    has_dot = dtype.itemsize == 1 and byte_dot(range_of(dtype), value_range(gemm.b), target)
    fills_words = index.is_multiple(inner.extent, 4) and trip_count(gemm.k) > 4  # two or more
    return dtype if has_dot and fills_words else _pair_type(gemm)


def as_words(gemm: Contraction, target: Target) -> Words | None:
    """The same GEMM over packed words, if A's layout allows reading it so."""
    (*outer, inner), narrow, wide = gemm.k, build.unwidened(gemm.a).dtype, gemm.reduction.dtype
    if not applies(gemm, target) or narrow != _element_type(gemm, inner, target):
        return None
    lanes = wide.itemsize // narrow.itemsize
    count, spare = polynomials.divide(inner.extent, const(lanes))
    step, views = index.variable(count), dict[Buffer, Source]()

    def in_place(operand: Expr, serial: int) -> Expr | None:
        load = build.unwidened(operand)
        if not isinstance(load, Load) or load.dtype.itemsize != narrow.itemsize:
            return None
        if inner in load.mask.free or polynomials.stride(load.index[0], inner) is not ONE:
            return None
        [offset] = substitute(load.index, {inner: mul(step, lanes)})
        word, misaligned = polynomials.divide(offset, const(lanes))
        if misaligned is not ZERO:
            return None
        views[view := Buffer(serial, wide)] = load.source
        return Load(view, (word,), load.mask)

    k = tuple(var for var in (*outer, step) if isinstance(var, Var))
    if spare is not ZERO or not k or not (a := in_place(gemm.a, _A_SERIAL)):
        return None
    if gemm.is_prepacked or not (b := in_place(gemm.b, _B_SERIAL)):
        places = (add(mul(step, lanes), n) for n in range(lanes))
        b = _joined([substitute([gemm.b], {inner: place})[0] for place in places])
    words = replace(gemm, reduction=Reduce("add", k, build.apply("mul", a, b)), a=a, b=b)
    found = lanes == 4 and byte_dot(range_of(narrow), value_range(gemm.b), target)
    return Words(words, *(found or (_PAIR_DOTS[wide], False)), lanes, views)


def _joined(parts: list[Expr]) -> Expr:
    """Packs the low bits of integers, or the bits of bfloat16s, into one word, little-endian."""
    bits, fields = 32 // len(parts), []
    for n, part in enumerate(parts):
        if part.dtype == FLOAT32:
            part = build.cast(build.apply("bitcast", build.unwidened(part), dtype=INT16), INT32)
        field = build.apply("and", part, const(2**bits - 1, INT32))
        fields.append(build.apply("shl", field, const(n * bits, INT32)))
    return build.apply("bitcast", build.combine("or", fields), dtype=parts[0].dtype)


def in_word_pairs(kernel: Kernel, words: Words, rows: int, target: Target) -> Kernel | None:
    """`kernel` with two words in each step of K, if a matrix instruction can take those."""
    reduction = inner_loops(kernel)[0]
    assert isinstance(reduction, Reduce)
    *outer, last = reduction.over
    has_matrix_form = words.dot in MATRIX_FORMS and target.has("i8mm") and not words.is_swapped
    is_even = rows % 2 == 0 and index.is_multiple(last.extent, 2)
    if not (has_matrix_form and is_even and trip_count(reduction.over) > 2):
        return None
    pair = index.variable(index.floordiv(last.extent, const(2)))
    terms = (substitute([reduction.body], {last: add(mul(pair, 2), n)})[0] for n in (0, 1))
    paired = build.reduce("add", (*outer, pair), build.apply("add", *terms))
    return kernel.with_roots(rewrite(kernel.roots, done={reduction: paired}))
