"""Integer dot-product intrinsics on 32-bit words that pack two int16s or four bytes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from jitnet.backends.llvm.tiles import Argument, TileType, elementwise, intrinsic
from jitnet.backends.llvm.vectors import Vector, bits, call, vector_type

_PMADD = {
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


@intrinsic(lambda pointer: pointer.type._replace(dtype="i32*"))
def as_i32_pointer(_: TileType, pointer: Argument) -> list[Vector]:
    """`as_i32_pointer(p)`: reinterprets a pointer, to load packed words."""
    return pointer.rows


def _unpack(words: Vector, dtype: str) -> Vector:
    kind = vector_type(dtype, words.lanes * 32 // bits(dtype))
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


def by_registers(function: Callable[..., Vector], lanes: int, *rows: Vector) -> Vector:
    """Applies `function` to each register of `rows`. LLVM cannot split a target intrinsic."""
    if (count := rows[0].lanes) <= lanes:
        return function(*rows)
    sides = range(count // 2), range(count // 2, count)
    low, high = (by_registers(function, lanes, *(x.extract(side) for x in rows)) for side in sides)
    return low.concat(high)


elementwise("dot2_i16", _pmaddwd)
for _bits in (256, 512):
    elementwise(f"pmaddubsw{_bits}", partial(by_registers, _pmaddubsw, _bits // 32))
    _vnni = partial(_dot4, f"llvm.x86.avx512.vpdpbusd.{_bits}")
    elementwise(f"vpdpbusd{_bits}", partial(by_registers, _vnni, _bits // 32))
for _name in ("sdot", "udot", "usdot"):
    _neon = partial(_dot4, f"llvm.aarch64.neon.{_name}.v4i32.v16i8")
    elementwise(_name, partial(by_registers, _neon, 4))
