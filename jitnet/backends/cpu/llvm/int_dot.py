"""The vocabulary for small integers, two or four of which are held in each 32-bit word."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from jitnet.backends.llvm.tiles import Argument, TileType, elementwise, intrinsic
from jitnet.backends.llvm.vectors import Vector, bits, call, vector_type


@intrinsic(lambda pointer: pointer.type._replace(dtype="i32*"))
def as_words(_: TileType, pointer: Argument) -> list[Vector]:
    """`as_words(p)`: the same address, for reading words."""
    return pointer.rows


def _parts(words: Vector, dtype: str) -> Vector:
    kind = vector_type(dtype, words.lanes * 32 // bits(dtype))
    return words.like(words.builder.bitcast(words.value, kind), dtype)


def _add_pairs(left: Vector, right: Vector, total: Vector) -> Vector:
    """Spelled so that LLVM finds `pmaddwd`, or VNNI's `vpdpwssd`."""
    left, right = (_parts(x, "i16").instruction("sext", "i32") for x in (left, right))
    products = left * right
    even, odd = (products.extract(range(first, products.lanes, 2)) for first in (0, 1))
    return total + (even + odd)


def _add_fours(left: Vector, right: Vector, total: Vector) -> Vector:
    """`pmaddubsw`, whose sums of two products saturate, and then `pmaddwd` by ones."""
    factors, kind = (_parts(x, "i8").value for x in (left, right)), _parts(total, "i16").value.type
    pairs = total.like(call(total.builder, "llvm.x86.avx2.pmadd.ub.sw", kind, *factors), "i16")
    ones, kind = pairs.lift(1).value, total.value.type
    return total + total.like(
        call(total.builder, "llvm.x86.avx2.pmadd.wd", kind, pairs.value, ones)
    )


def _vnni(left: Vector, right: Vector, total: Vector) -> Vector:
    """`vpdpbusd`."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    factors = (_parts(x, "i8").value for x in (left, right))
    return total.like(call(total.builder, name, total.value.type, total.value, *factors))


def _by_registers(function: Callable[..., Vector], lanes: int, *rows: Vector) -> Vector:
    """`function` on each register of `rows`. LLVM cannot split one processor's own instruction."""
    if (count := rows[0].lanes) <= lanes:
        return function(*rows)
    halves = range(count // 2), range(count // 2, count)
    low, high = (
        _by_registers(function, lanes, *(x.extract(half) for x in rows)) for half in halves
    )
    return low.concat(high)


elementwise("add_pairs", _add_pairs)
elementwise("add_fours", partial(_by_registers, _add_fours, 8))
elementwise("vnni256", partial(_by_registers, _vnni, 8))
elementwise("vnni512", partial(_by_registers, _vnni, 16))
