"""Integer GEMMs with dot-product instructions: `pmaddwd`, `pmaddubsw` and VNNI.

Two int16s or four bytes that are adjacent along K are packed into a 32-bit word, and an instruction
adds the dot product of two words to an int32. For int16 that is exact. For bytes it is exact with
VNNI; `pmaddubsw` saturates at 16 bits, so it needs reduced-range (7-bit) weights.
"""

from __future__ import annotations

import functools

from jitnet.backends.cpu.codegen.emitter import CpuEmitter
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
"""A's memory, read as packed words."""


def applies(gemm: Contraction) -> bool:
    """Whether the GEMM accumulates in int32, and both operands fit in int16."""
    dtypes = {build.unwidened(x).dtype for x in (gemm.a, gemm.b)}
    return gemm.reduction.dtype == INT32 and dtypes <= {INT8, UINT8, INT16}


def repacking(gemm: Contraction, a: Operand, target: Target) -> Repacking | None:
    """The copy of A that makes its elements form words, or None if they already do."""
    load, offset, inner, _ = a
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
    fills_words = index.is_multiple(inner.extent, 4) and inner.extent is not const(4)  # two or more
    has_bytes = fills_words and _byte_intrinsic(gemm, target)
    return build.unwidened(gemm.a).dtype if has_bytes else INT16


def _byte_intrinsic(gemm: Contraction, target: Target) -> str | None:
    """The intrinsic for an exact dot product of bytes, if the target has one."""
    a, b = map(build.unwidened, (gemm.a, gemm.b))
    if (a.dtype, b.dtype) != (UINT8, INT8):
        return None
    match target.vector_bytes, b:
        case 64, _ if target.has("avx512vnni"):
            return "vnni512"
        case 32, _ if target.has("avxvnni"):
            return "vnni256"
        case 32, Load(source) if target.has("avx2") and source.is_reduced_range:
            return "pmaddubsw"
    return None


def packed(gemm: Contraction, target: Target) -> Contraction | None:
    """The same GEMM over packed words, if A's layout allows reading it so."""
    load, inner = build.unwidened(gemm.a), gemm.k[-1]
    if not (applies(gemm) and isinstance(load, Load)) or inner in load.mask.free:
        return None
    is_dense = polynomials.stride(load.index[0], inner) is ONE
    if not is_dense or load.dtype != _element_type(gemm, inner, target):
        return None
    parts = INT32.itemsize // load.dtype.itemsize
    count, spare = polynomials.divide(inner.extent, const(parts))
    step = index.variable(count)
    [offset] = substitute(load.index, {inner: mul(step, parts)})
    word, misaligned = polynomials.divide(offset, const(parts))
    if spare is not ZERO or misaligned is not ZERO or not isinstance(step, Var):
        return None
    a = Load(_WORDS, (word,), load.mask)
    indices = (add(mul(step, parts), n) for n in range(parts))
    b = _joined([substitute([gemm.b], {inner: k})[0] for k in indices])
    reduction = Reduce("add", (*gemm.k[:-1], step), build.apply("mul", a, b))
    return Contraction(reduction, a, b, gemm.m, gemm.n)


def _joined(parts: list[Expr]) -> Expr:
    """Packs the low bits of `parts` into one word, little-endian."""
    size = 1 << 32 // len(parts)
    fields = (
        build.apply("mul", build.apply("and", part, const(size - 1, INT32)), const(size**n, INT32))
        for n, part in enumerate(parts)
    )
    return functools.reduce(functools.partial(build.apply, "or"), fields)


def prepare(emitter: CpuEmitter, gemm: Contraction, target: Target) -> None:
    """Makes `emitter` read A as words, and accumulate with the dot-product intrinsic."""
    pointer = emitter.pointer(loads(gemm.a)[-1].source)
    emitter.pointers[_WORDS] = emitter.function.assign("words", f"as_i32_pointer({pointer})")
    emitter.multiply_add = _byte_intrinsic(gemm, target) or "dot2_i16"
