"""Dot-product intrinsics on 32-bit words that pack four bytes, two int16s or two bfloat16s."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

from llvmlite import ir

from jitnet.backends.llvm.tiles import Argument, TileType, add, elementwise, intrinsic
from jitnet.backends.llvm.vectors import BFLOAT, Vector, bits, build_vector, call, vector_type

_PMADD = {
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


def _reinterpret(_: TileType, pointer: Argument) -> list[Vector]:
    """`as_i32_pointer(p)` and `as_f32_pointer(p)`: reinterpret a pointer, to load packed words."""
    return pointer.rows


def _unpack(words: Vector, dtype: str) -> Vector:
    kind = vector_type(dtype, words.lanes * bits(words.dtype) // bits(dtype))
    return words.like(words.builder.bitcast(words.value, kind), dtype)


def _pmaddwd(left: Vector, right: Vector, acc: Vector) -> Vector:
    """Written as the pattern that LLVM matches to `pmaddwd`, or to VNNI's `vpdpwssd`."""
    left, right = (_unpack(x, "i16").instruction("sext", "i32") for x in (left, right))
    terms = left * right
    even, odd = (terms.extract(range(first, terms.lanes, 2)) for first in (0, 1))
    return acc + (even + odd)


def _pmaddubsw(left: Vector, right: Vector, acc: Vector) -> Vector:
    """`pmaddubsw`, whose pairwise sums saturate at 16 bits, and then `pmaddwd` by ones."""
    operands, kind = (_unpack(x, "i8").value for x in (left, right)), _unpack(acc, "i16").value.type
    of_bytes, of_pairs = _PMADD[acc.lanes]
    pairs = acc.like(call(acc.builder, f"llvm.x86.{of_bytes}", kind, *operands), "i16")
    ones, kind = pairs.lift(1).value, acc.value.type
    return acc + acc.like(call(acc.builder, f"llvm.x86.{of_pairs}", kind, pairs.value, ones))


def _dot4(name: str, left: Vector, right: Vector, acc: Vector) -> Vector:
    """The LLVM intrinsic `name`, which adds the dot product of four bytes to each lane."""
    operands = (_unpack(x, "i8").value for x in (left, right))
    return acc.like(call(acc.builder, name, acc.value.type, acc.value, *operands))


def _vdpbf16ps(left: Vector, right: Vector, acc: Vector) -> Vector:
    kind = ir.VectorType(BFLOAT, 2 * acc.lanes)
    operands = (acc.builder.bitcast(x.value, kind) for x in (left, right))
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * acc.lanes}"
    return acc.like(call(acc.builder, name, acc.value.type, acc.value, *operands))


def _shuffled(first: Vector, second: Vector, *places: tuple[int, int]) -> Vector:
    """Fills each register of four lanes from the same one of both: a place is (operand, lane)."""
    both, lanes = first.concat(second), first.lanes
    return both.extract([n + x * lanes + i for n in range(0, lanes, 4) for x, i in places])


@intrinsic(lambda acc: acc.type)
def swap_blocks(_: TileType, acc: Argument) -> list[Vector]:
    """`swap_blocks(acc)`: converts between rows and the 2 x 2 blocks of `smmla`, either way.

    Of four columns in two rows, the upper row's register holds the left block.
    """
    pairs = zip(acc.rows[::2], acc.rows[1::2], strict=True)
    return [_shuffled(*x, (0, i), (0, i + 1), (1, i), (1, i + 1)) for x in pairs for i in (0, 2)]


def _mmla(name: str, out: TileType, *args: Argument) -> list[Vector]:
    """`smmla(a0, b0, a1, b1, acc)`: two steps of K, on accumulators in 2 x 2 blocks."""
    a0, b0, a1, b1, acc = args
    instruction = partial(_dot4, f"llvm.aarch64.neon.{name}.v4i32.v16i8")
    low, high = ([x.instruction("zext", "i64") for x in step.rows] for step in (a0, a1))
    rows = [x | y << 32 for x, y in zip(low, high, strict=True)]  # which LLVM loads as one
    pairs = (rows[n : n + 2] * (out.lanes // 4) for n in range(0, out.rows, 2))
    lefts = [_unpack(build_vector(pair), "i32") for pair in pairs]
    columns = b0.scalar, b1.scalar
    rights = [_shuffled(*columns, (0, i), (1, i), (0, i + 1), (1, i + 1)) for i in (0, 2)]
    operands = zip(product(lefts, rights), acc.rows, strict=True)
    return [by_registers(instruction, 4, *sides, sums) for sides, sums in operands]


def by_registers(function: Callable[..., Vector], lanes: int, *rows: Vector) -> Vector:
    """Applies `function` to each register of `rows`. LLVM cannot split a target intrinsic."""
    if (count := rows[0].lanes) <= lanes:
        return function(*rows)
    sides = range(count // 2), range(count // 2, count)
    low, high = (by_registers(function, lanes, *(x.extract(side) for x in rows)) for side in sides)
    return low.concat(high)


for _dtype in "i32", "f32":
    add(f"as_{_dtype}_pointer", lambda p, to=f"{_dtype}*": p.type._replace(dtype=to), _reinterpret)
elementwise("dot2_i16", _pmaddwd)
elementwise("vdpbf16ps", partial(by_registers, _vdpbf16ps, 16))
for _bits in (256, 512):
    elementwise(f"pmaddubsw{_bits}", partial(by_registers, _pmaddubsw, _bits // 32))
    _vnni = partial(_dot4, f"llvm.x86.avx512.vpdpbusd.{_bits}")
    elementwise(f"vpdpbusd{_bits}", partial(by_registers, _vnni, _bits // 32))
for _name in ("sdot", "udot", "usdot"):
    _neon = partial(_dot4, f"llvm.aarch64.neon.{_name}.v4i32.v16i8")
    elementwise(_name, partial(by_registers, _neon, 4))
for _name in ("smmla", "ummla", "usmmla"):
    add(_name, lambda *args: args[-1].type, partial(_mmla, _name))
