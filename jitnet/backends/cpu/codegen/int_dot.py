"""Contractions of small integers, two or four steps of the depth at a time.

Neighbouring factors make one 32-bit word. An instruction multiplies such words part by part, and
adds the products up in 32 bits. For 16-bit parts that is always exact. For bytes it is so with
VNNI; without, pairs of products saturate at 16 bits, unless the weights have only seven.
"""

from __future__ import annotations

import functools

from jitnet.backends.cpu.codegen.emitter import TaskWriter
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import INT8, INT16, INT32, UINT8, DType
from jitnet.compiler.ir.expr import ONE, ZERO, Expr, Load, Reduce, Var, const, loads
from jitnet.compiler.ir.kernel import Buffer
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.target import Operand, Repacking

_WORDS = Buffer(-2, INT32)
"""The left operand's memory, read as words."""


def suit(whole: Contraction) -> bool:
    """Whether the sum is in int32, and both factors fit in int16."""
    narrow = {build.unwidened(factor).dtype for factor in (whole.a, whole.b)}
    return whole.reduction.dtype == INT32 and narrow <= {INT8, UINT8, INT16}


def repacking(whole: Contraction, left: Operand, target: Target) -> Repacking | None:
    """A copy of the left operand in which its parts make up words, unless they already do."""
    load, offset, inner, _ = left
    is_dense = polynomials.stride(offset, inner) is ONE and inner not in load.mask.free
    is_aligned = load.dtype == INT16 or index.is_multiple(sub(offset, inner), 4)
    if is_dense and is_aligned and load.dtype == _part_type(whole, inner, target):
        return None
    last = [inner, *(axis for axis in whole.k if axis in load.index[1:])][-1]
    if index.is_multiple(inner.extent, 2) and not index.is_multiple(last.extent, 2):
        return Repacking(INT16, inner)  # an image's three channels make no pairs, but taps may
    return Repacking(_part_type(whole, last, target))


def _part_type(whole: Contraction, inner: Var, target: Target) -> DType:
    """The narrowest type for the left operand's parts, if they lie along `inner`."""
    fills_words = index.is_multiple(inner.extent, 4) and inner.extent is not const(4)  # two or more
    return UINT8 if fills_words and _for_bytes(whole, target) else INT16


def _for_bytes(whole: Contraction, target: Target) -> str | None:
    """The function that multiplies and adds the factors exactly as bytes, if there is one."""
    left, right = map(build.unwidened, (whole.a, whole.b))
    if (left.dtype, right.dtype) != (UINT8, INT8):
        return None
    match target.vector_bytes, right:
        case 64, _ if target.has("avx512vnni"):
            return "vnni512"
        case 32, _ if target.has("avxvnni"):
            return "vnni256"
        case 32, Load(source) if target.has("avx2") and source.is_reduced_range:
            return "dot4_i8"
    return None


def in_words(whole: Contraction, target: Target) -> Contraction | None:
    """`whole` over words, if the left operand's parts lie in memory as those of words do."""
    load, inner = build.unwidened(whole.a), whole.k[-1]
    if not (suit(whole) and isinstance(load, Load)) or inner in load.mask.free:
        return None
    is_dense = polynomials.stride(load.index[0], inner) is ONE
    if not is_dense or load.dtype != _part_type(whole, inner, target):
        return None
    parts = INT32.itemsize // load.dtype.itemsize
    count, spare = polynomials.divide(inner.extent, const(parts))
    step = index.variable(count)
    [offset] = substitute(load.index, {inner: mul(step, parts)})
    word, askew = polynomials.divide(offset, const(parts))
    if spare is not ZERO or askew is not ZERO or not isinstance(step, Var):
        return None
    left = Load(_WORDS, (word,), load.mask)
    right = _joined(
        [substitute([whole.b], {inner: add(mul(step, parts), n)})[0] for n in range(parts)]
    )
    total = Reduce("add", (*whole.k[:-1], step), build.apply("mul", left, right))
    return Contraction(total, left, right, whole.m, whole.n)


def _joined(parts: list[Expr]) -> Expr:
    """The word that holds the low bits of each part, the first lowest."""
    size = 1 << 32 // len(parts)
    fields = (
        build.apply("mul", build.apply("and", part, const(size - 1, INT32)), const(size**n, INT32))
        for n, part in enumerate(parts)
    )
    return functools.reduce(functools.partial(build.apply, "or"), fields)


def prepare(writer: TaskWriter, whole: Contraction, target: Target) -> None:
    """Has `writer` read the left operand of `whole` as words, and multiply them part by part."""
    parts = loads(whole.a)[-1].source
    writer.pointers[_WORDS] = writer.function.assign(
        "words", f"as_i32_pointer({writer.pointer(parts)})"
    )
    writer.multiply_add = _for_bytes(whole, target) or "dot2_i16"
