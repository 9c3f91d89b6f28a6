"""Loading and storing tiles. No lane that a count or a mask leaves out ever touches memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from jitnet.backends.llvm import arithmetic
from jitnet.backends.llvm.tiles import Argument, TileType, add, first_lanes, intrinsic
from jitnet.backends.llvm.vectors import (
    I32,
    Vector,
    bits,
    build_vector,
    call,
    element_type,
    if_else,
    mangled,
    vector_type,
)


def _stored_as(pointer: Vector) -> str:
    """The type in memory of what `pointer` points at: a bool takes a byte."""
    return pointer.dtype[:-1].replace("b8", "u8")


def advance(pointer: Vector, offset: Vector) -> Vector:
    """`pointer`, `offset` elements further on."""
    element = element_type(_stored_as(pointer))
    return pointer.like(pointer.builder.gep(pointer.value, [offset.value], source_etype=element))


def _places(pointer: Argument, offset: Argument, rows: int) -> list[Vector]:
    bases, offsets = (arg.rows * (rows // arg.type.rows) for arg in (pointer, offset))
    return [advance(*pair) for pair in zip(bases, offsets, strict=True)]


def _loaded(
    pointer: Argument, offset: Argument, lanes: Argument | None = None, *_: Any
) -> TileType:
    rows = max(pointer.type.rows, offset.type.rows)
    return TileType(pointer.type.dtype[:-1], rows, lanes.literal if lanes else 1)


def _alignment(place: Vector, lanes: int) -> int:
    """The bytes that `place` is a multiple of, if it is a multiple of `lanes` elements."""
    return min(lanes * bits(_stored_as(place)) // 8, 16)


def _read(place: Vector, lanes: int, aligned: bool = False) -> Any:
    kind, alignment = vector_type(_stored_as(place), lanes), _alignment(place, lanes**aligned)
    return place.builder.load(place.value, typ=kind, align=alignment)


def _masked(name: str, place: Vector, mask: Vector, value: Any = None) -> Any:
    builder, kind = place.builder, vector_type(_stored_as(place), mask.lanes)
    name = f"llvm.masked.{name}.{mangled(kind)}.p0"
    if value is None:
        access = call(builder, name, kind, place.value, mask.value, kind(None))
    else:
        access = call(builder, name, ir.VoidType(), value, place.value, mask.value)
    # Without an alignment, a GPU would move each element byte by byte.
    attributes = access.arg_attributes[int(value is not None)] = ir.values.ArgumentAttributes()
    attributes.align = _alignment(place, 1)
    return access if value is None else None


def _by_count(
    count: Argument | None, lanes: int, whole: Callable[[], Any], part: Callable[[Vector], Any]
) -> Any:
    """`whole()` where all lanes count, as they do everywhere but at the end of an axis."""
    if count is None or (count.literal or 0) >= lanes:
        return whole()
    return if_else(count.builder, (count.scalar >= lanes).value, whole, lambda: part(count.scalar))


def _typed(place: Vector, value: Any) -> Vector:
    return arithmetic.cast(place.like(value, _stored_as(place)), place.dtype[:-1])


def _zeros(like: Vector, length: int) -> Any:
    """A pointer to `length` zeros of the type that `like` points at."""
    module, size = like.builder.module, length * bits(_stored_as(like)) // 8
    if (name := f"zeros{size}") not in module.globals:
        block = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), size), name)
        block.initializer, block.global_constant = block.value_type(None), True
        block.linkage, block.align = "internal", 64
    return module.globals[name]


def _or_zeros(place: Vector, mask: Vector, length: int) -> Vector:
    return place.like(place.builder.select(mask.value, place.value, _zeros(place, length)))


@intrinsic(lambda *args: TileType(args[0].type.dtype, max(arg.type.rows for arg in args)))
def at(form: TileType, pointer: Argument, offset: Argument, *guard: Argument) -> list[Vector]:
    """`at(p, offset[, mask, length])`: a pointer a row; where `mask` fails, to `length` zeros."""
    places = _places(pointer, offset, form.rows)
    if not guard:
        return places
    masks = guard[0].broadcast(TileType("b8", form.rows))
    return [_or_zeros(*pair, guard[1].literal) for pair in zip(places, masks, strict=True)]


def _load(
    form: TileType,
    pointer: Argument,
    offset: Argument,
    _: Argument | None = None,
    count: Argument | None = None,
    stride: Argument | None = None,
    *,
    aligned: bool,
) -> list[Vector]:
    """`load(p, offset[, lanes[, count[, stride]]])`: of each row's lanes, `count` are read."""
    lanes = form.lanes

    def strided(place: Vector, step: Vector, last: Vector | None) -> Any:
        numbers = [step.lift(lane) for lane in range(lanes)]
        numbers = [arithmetic.minimum(last, n) for n in numbers] if last else numbers
        return build_vector([place.like(_read(advance(place, n * step), 1)) for n in numbers]).value

    def row(place: Vector) -> Vector:
        if stride is not None and count is not None:
            last = None if (count.literal or 0) >= lanes else count.scalar - 1
            return _typed(place, strided(place, stride.scalar, last))
        value = _by_count(
            count,
            lanes,
            lambda: _read(place, lanes, aligned),
            lambda n: _masked("load", place, first_lanes(n, lanes)),
        )
        return _typed(place, value)

    return [row(place) for place in _places(pointer, offset, form.rows)]


def _masked_form(pointer: Argument, offset: Argument, mask: Argument) -> TileType:
    rows = max(pointer.type.rows, offset.type.rows, mask.type.rows)
    return TileType(pointer.type.dtype[:-1], rows, max(offset.type.lanes, mask.type.lanes))


@intrinsic(_masked_form)
def load_where(form: TileType, pointer: Argument, offset: Argument, mask: Argument) -> list[Vector]:
    """`load_where(p, offset, mask)`: consecutive elements in the lanes of `mask`, else zeros."""
    masks = mask.broadcast(form._replace(dtype="b8"))
    pairs = zip(_places(pointer, offset, form.rows), masks, strict=True)
    return [_typed(place, _masked("load", place, row)) for place, row in pairs]


@intrinsic(_masked_form)
def gather(form: TileType, pointer: Argument, offset: Argument, mask: Argument) -> list[Vector]:
    """`gather(p, offsets, mask)`: one element for each lane where `mask` holds, else zero."""
    base, rows = pointer.scalar, []
    masks = mask.broadcast(form._replace(dtype="b8"))
    for offsets, holds in zip(offset.broadcast(form._replace(dtype="i64")), masks, strict=True):
        places = [advance(base, offsets.extract([lane])) for lane in range(form.lanes)]
        if mask.literal is not True:
            places = [_or_zeros(p, holds.extract([lane]), 1) for lane, p in enumerate(places)]
        rows.append(_typed(base, build_vector([p.like(_read(p, 1)) for p in places]).value))
    return rows


def _store(
    _: None,
    pointer: Argument,
    offset: Argument,
    value: Argument,
    width: Argument | None = None,
    count: Argument | None = None,
    stride: Argument | None = None,
    *,
    aligned: bool,
) -> None:
    """`store(p, offset, value[, lanes[, count[, stride]]])`: the inverse of `load`."""
    form, builder = _loaded(pointer, offset, width), pointer.builder
    dtype, lanes = _stored_as(pointer.scalar), form.lanes
    rows = [arithmetic.cast(row, dtype) for row in value.broadcast(form)]
    pairs = list(zip(_places(pointer, offset, form.rows), rows, strict=True))

    def whole() -> None:
        for place, row in pairs:
            builder.store(row.value, place.value, align=_alignment(place, lanes**aligned))

    def part(number: Vector) -> None:
        mask = first_lanes(number, lanes)
        for place, row in pairs:
            _masked("store", place, mask, row.value)

    if stride is None or count is None:
        _by_count(count, lanes, whole, part)
        return
    for lane in reversed(range(lanes)):  # a lane past the count lands on the last, which follows
        step = arithmetic.minimum(count.scalar - 1, count.scalar.lift(lane)) * stride.scalar
        for place, row in pairs:
            builder.store(row.extract([lane]).value, advance(place, step).value)


# The aligned twins promise that each row starts at a multiple of its lanes.
for _suffix in ("", "_aligned"):
    add(f"load{_suffix}", _loaded, functools.partial(_load, aligned=bool(_suffix)))
    add(f"store{_suffix}", lambda *_: None, functools.partial(_store, aligned=bool(_suffix)))


@intrinsic(lambda pointer, *_: pointer.type)
def prefetch(_: TileType, pointer: Argument, offset: Argument, pace: Argument) -> list[Vector]:
    """`prefetch(p, offset, pace)`: asks for a line, and gives `p` moved on by `pace` elements."""
    hints = I32(0), I32(2), I32(1)  # to be read; into the second-level cache; data
    place = advance(pointer.scalar, offset.scalar)
    call(pointer.builder, "llvm.prefetch.p0", ir.VoidType(), place.value, *hints)
    return [advance(pointer.scalar, pace.scalar)]


@intrinsic(lambda *_: None)
def require(_: None, fault: Argument, holds: Argument, number: Argument) -> None:
    """`require(fault, holds, number)`: writes `number` to `fault` unless `holds` everywhere."""
    builder, sound = fault.builder, holds.scalar
    place, code = fault.scalar.value, number.scalar.value
    for row in holds.rows[1:]:
        sound &= row
    with builder.if_then((~sound).any(), likely=False):
        builder.store(code, place)
