"""Intrinsics for a GEMV on tensor cores, whose operands are decoded in registers."""

from __future__ import annotations

from jitnet.backends.cuda.codegen.gemm.mma_gemv import WORDS
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.llvm.arithmetic import cast, float16_type
from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.vectors import Vector, build_vector, from_words, words

_MANTISSA_BITS, _EXPONENT_BIAS = {"f16": 10, "bf16": 7}, {"f16": 15, "bf16": 127}
_WINDOW = {"f16": 8, "bf16": 4}  # the low bits of the mantissa in which a field may lie


@intrinsic(lambda *args: TileType(args[-1].type.dtype, 2, 2 * WORDS))
def dequantize(out: TileType, packed: Argument, *args: Argument) -> list[Vector]:
    """`dequantize(words, shift, mask, zero, scale)`: `(field - zero) * scale`, in the scale's type,
    for the field at `shift` in each half of each word.

    Under a suitable exponent, a field is the low part of a float. Subtracting the rest is exact.
    """
    (shift, mask, zeros, scales), dtype, builder = args, out.dtype, packed.builder
    place = shift.literal % _WINDOW[dtype]
    power, each_half = _MANTISSA_BITS[dtype] - place, 0x10001
    exponent = _EXPONENT_BIAS[dtype] + power << _MANTISSA_BITS[dtype]
    rows = [x.broadcast(x.type._replace(rows=out.rows)) for x in (zeros, scales)]
    results = []
    for row, zero, scale in zip(packed.broadcast(TileType("i32", 2, WORDS)), *rows, strict=True):
        moved = words(cast(row, "u32") >> shift.literal - place)
        masks = (mask.literal << place) * each_half, exponent * each_half
        biased = from_words([ptx.and_or(word, *masks) for word in moved], dtype)
        offset = cast(zero + 2.0**power, dtype)
        x, y, z = (
            builder.bitcast(v.splat(out.lanes).value, float16_type(biased, dtype))
            for v in (biased, offset, scale)
        )
        results.append(biased.like(builder.fmul(builder.fsub(x, y), z)).bitcast(dtype))
    return results


@intrinsic(lambda first, _: TileType(first.type.dtype, 1, 2 * WORDS))
def interleave(out: TileType, *parts: Argument) -> list[Vector]:
    """`interleave(first, second)`: their lanes by turns, in the order that `dequantize` gives."""
    [first], [second] = (x.broadcast(out._replace(lanes=WORDS)) for x in parts)
    return [build_vector([x.extract([n]) for n in range(WORDS) for x in (first, second)])]


@intrinsic(lambda acc, *_: acc.type)
def mma_fragments(_: TileType, acc: Argument, a: Argument, b: Argument) -> list[Vector]:
    """`mma_fragments(acc, a, b)`: `acc + A @ B` by `mma.sync`. The two rows of `acc` and of `a` are
    eight rows apart in the warp's tile. A quad's lanes of `a` and `b` make up K, in any order."""
    sums = [row.extract([lane]).value for row in acc.rows for lane in (0, 1)]
    upper, lower, column = map(words, (*a.rows, b.scalar))
    for k in range(0, len(column), 2):
        parts = upper[k], lower[k], upper[k + 1], lower[k + 1], *column[k : k + 2]
        sums = ptx.mma_sync(acc.builder, [a.type.dtype] * 2, sums, [x.value for x in parts])
    return [build_vector([*map(acc.scalar.like, row)]) for row in (sums[:2], sums[2:])]


@intrinsic(lambda value, _: value.type)
def from_quad(out: TileType, value: Argument, quad: Argument) -> list[Vector]:
    """`from_quad(value, n)`: what the thread in the same place of the warp's quad `n` has."""
    distance = ptx.special(value.builder, "tid") & 28 ^ 4 * quad.literal
    return [from_words([ptx.shuffle_xor(x, distance) for x in words(value.scalar)], out.dtype)]
