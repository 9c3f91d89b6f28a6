"""The vocabulary for pairs of 16-bit integers, each held in one 32-bit word."""

from __future__ import annotations

from jitnet.backends.native.tiles import Argument, Form, elementwise, intrinsic
from jitnet.backends.native.vectors import Vector, vector_type


@intrinsic(lambda pointer: pointer.form._replace(dtype="i32*"))
def as_words(_: Form, pointer: Argument) -> list[Vector]:
    """`as_words(p)`: the same address, for reading pairs."""
    return pointer.rows


def _add_pairs(left: Vector, right: Vector, total: Vector) -> Vector:
    """Spelled so that LLVM finds `pmaddwd`, or VNNI's `vpdpwssd`."""
    count = 2 * total.lanes
    left, right = (
        x.like(x.builder.bitcast(x.value, vector_type("i16", count))).instruction("sext", "i32")
        for x in (left, right)
    )
    products = left * right
    return total + (products.part(range(0, count, 2)) + products.part(range(1, count, 2)))


elementwise("add_pairs", _add_pairs)
