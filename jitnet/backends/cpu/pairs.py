"""Contractions of small integers, two steps of the depth at a time.

Two neighbouring 16-bit factors make one 32-bit word, and one instruction multiplies such words
half by half and adds both products up in 32 bits. Unlike its twin for bytes, it never saturates.
"""

from __future__ import annotations

from jitnet.backends.cpu.writer import TaskWriter
from jitnet.compiler import build, index, polynomials
from jitnet.compiler.contraction import Contraction
from jitnet.compiler.dtypes import INT8, INT16, INT32, UINT8
from jitnet.compiler.ir import ONE, ZERO, Load, Reduce, Var, const, loads
from jitnet.compiler.polynomials import add, mul
from jitnet.compiler.program import Buffer
from jitnet.compiler.rewriting import substitute

_WORDS = Buffer(-2, INT32)
"""The left operand's memory, read as words."""


def suit(whole: Contraction) -> bool:
    """Whether the sum is in int32, and both factors fit in int16."""
    narrow = {build.unwidened(factor).dtype for factor in (whole.left, whole.right)}
    return whole.total.dtype == INT32 and narrow <= {INT8, UINT8, INT16}


def paired(whole: Contraction) -> Contraction | None:
    """`whole` over words, if the left operand's pairs lie in memory as words do."""
    load, inner = build.unwidened(whole.left), whole.depth[-1]
    if not (suit(whole) and isinstance(load, Load) and load.dtype == INT16):
        return None
    if polynomials.stride(load.index[0], inner) is not ONE or inner in load.mask.free:
        return None
    count, odd = polynomials.divide(inner.extent, const(2))
    pair = index.variable(count)
    [offset] = substitute(load.index, {inner: mul(pair, 2)})
    word, askew = polynomials.divide(offset, const(2))
    if odd is not ZERO or askew is not ZERO or not isinstance(pair, Var):
        return None
    low, high = (substitute([whole.right], {inner: add(mul(pair, 2), n)})[0] for n in (0, 1))
    low = build.apply("and", low, const(0xFFFF, INT32))
    left = Load(_WORDS, (word,), load.mask)
    right = build.apply("or", low, build.apply("mul", high, const(1 << 16, INT32)))
    total = Reduce("add", (*whole.depth[:-1], pair), build.apply("mul", left, right))
    return Contraction(total, left, right, whole.rows, whole.columns)


def prepare(writer: TaskWriter, whole: Contraction) -> None:
    """Has `writer` read the left operand of `whole` as words, and multiply them as pairs."""
    halves = writer.pointer(loads(whole.left)[-1].source)
    writer.pointers[_WORDS] = writer.function.assign("words", f"as_words({halves})")
    writer.multiply_add = "add_pairs"
