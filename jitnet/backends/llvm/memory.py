"""Intrinsics that load and store tiles. A lane outside the count or mask never touches memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from jitnet.backends.llvm import arithmetic, vectors
from jitnet.backends.llvm.tiles import Argument, TileType, add, first_lanes, intrinsic
from jitnet.backends.llvm.vectors import I32, I64, Vector, bits, call, if_else, mangled, vector_type

_MAX_SHUFFLED_STRIDE = 4
_LINE, _PAGE = 64, 4096  # bytes
_PAGES = 8  # that are prefetched in turn


def _stored_as(pointer: Vector) -> str:
    """The pointee's dtype in memory, where a bool takes a byte."""
    return pointer.dtype[:-1].replace("b8", "u8")


def advance(pointer: Vector, offset: Vector) -> Vector:
    """`pointer + offset`, in elements."""
    element = vectors.element_type(_stored_as(pointer))
    return pointer.like(pointer.builder.gep(pointer.value, [offset.value], source_etype=element))


def _addresses(pointer: Argument, offset: Argument, rows: int) -> list[Vector]:
    bases, offsets = (arg.rows * (rows // arg.type.rows) for arg in (pointer, offset))
    return [advance(*pair) for pair in zip(bases, offsets, strict=True)]


def load_type(pointer: Argument, offset: Argument, *extent: Argument) -> TileType:
    rows = max(pointer.type.rows, offset.type.rows)
    return TileType(pointer.type.dtype[:-1], rows, extent[0].literal if extent else 1)


def _alignment(ptr: Vector, lanes: int) -> int:
    """The alignment in bytes of an address that is a multiple of `lanes` elements."""
    return min(lanes * bits(_stored_as(ptr)) // 8, 16)


def _read(ptr: Vector, lanes: int, aligned: bool = False) -> Any:
    kind, alignment = vector_type(_stored_as(ptr), lanes), _alignment(ptr, lanes**aligned)
    return ptr.builder.load(ptr.value, typ=kind, align=alignment)


def _masked(name: str, ptr: Vector, mask: Vector, value: Any = None) -> Any:
    if value is None and ptr.on_gpu:  # LLVM 22 aborts on a whole vector whose mask is constant
        lanes = ((ptr.lift(n, "i64"), mask.extract([n])) for n in range(mask.lanes))
        return vectors.build_vector([_load_if(advance(ptr, n), holds) for n, holds in lanes]).value
    return _masked_call(name, ptr, vector_type(_stored_as(ptr), mask.lanes), mask.value, value)


def _load_if(ptr: Vector, holds: Vector) -> Vector:
    """One element, or zero unless `holds`."""
    builder, kind = ptr.builder, ir.VectorType(vectors.element_type(_stored_as(ptr)), 1)
    mask = builder.bitcast(holds.value, ir.VectorType(holds.value.type, 1))
    return ptr.like(builder.extract_element(_masked_call("load", ptr, kind, mask), I32(0)))


def _masked_call(name: str, ptr: Vector, kind: Any, mask: Any, value: Any = None) -> Any:
    builder, name = ptr.builder, f"llvm.masked.{name}.{mangled(kind)}.p0"
    if value is None:
        access = call(builder, name, kind, ptr.value, mask, kind(None))
    else:
        access = call(builder, name, ir.VoidType(), value, ptr.value, mask)
    # Without an alignment, a GPU would move each element byte by byte.
    attributes = access.arg_attributes[int(value is not None)] = ir.values.ArgumentAttributes()
    attributes.align = _alignment(ptr, 1)
    return access if value is None else None


def _by_count(
    count: Argument | None, lanes: int, full: Callable[[], Any], tail: Callable[[Vector], Any]
) -> Any:
    """Branches to `full()` if all lanes are active, or to `tail(count)` at the end of an axis."""
    if count is None or (count.literal or 0) >= lanes:
        return full()
    return if_else(count.builder, (count.scalar >= lanes).value, full, lambda: tail(count.scalar))


def _typed(ptr: Vector, value: Any) -> Vector:
    return arithmetic.cast(ptr.like(value, _stored_as(ptr)), ptr.dtype[:-1])


def _shuffled(ptr: Vector, offsets: Sequence[int]) -> Any:
    """The elements at `offsets`, by one load of the window that they span and a shuffle."""
    first, last = min(offsets), max(offsets)
    window = _read(advance(ptr, Vector(ptr.builder, I64(first), "i64")), last - first + 1)
    picked = ptr.like(window, _stored_as(ptr)).extract([offset - first for offset in offsets])
    return picked.splat(len(offsets)).value


def _zeros(like: Vector, length: int) -> Any:
    """A pointer to a constant array of `length` zeros of the dtype that `like` points at."""
    module, size = like.builder.module, length * bits(_stored_as(like)) // 8
    if (name := f"zeros{size}") not in module.globals:
        block = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), size), name)
        block.initializer, block.global_constant = block.value_type(None), True
        block.linkage, block.align = "internal", 64
    return module.globals[name]


def _or_zeros(ptr: Vector, mask: Vector, length: int) -> Vector:
    return ptr.like(ptr.builder.select(mask.value, ptr.value, _zeros(ptr, length)))


@intrinsic(lambda *args: TileType(args[0].type.dtype, max(arg.type.rows for arg in args)))
def at(out: TileType, pointer: Argument, offset: Argument, *guard: Argument) -> list[Vector]:
    """`at(p, offset[, mask, length])`: a pointer per row, or to `length` zeros if masked out."""
    ptrs = _addresses(pointer, offset, out.rows)
    if not guard:
        return ptrs
    masks = guard[0].broadcast(TileType("b8", out.rows))
    return [_or_zeros(*pair, guard[1].literal) for pair in zip(ptrs, masks, strict=True)]


def lane_pointers(ptr: Vector, lanes: int, count: Argument, stride: Argument) -> list[Vector]:
    """The address of each lane of a strided access. Lanes past `count` repeat the last one."""
    numbers = [stride.scalar.lift(lane) for lane in range(lanes)]
    if (count.literal or 0) < lanes:
        numbers = [arithmetic.minimum(count.scalar - 1, number) for number in numbers]
    return [advance(ptr, number * stride.scalar) for number in numbers]


def _load(out: TileType, *args: Argument, aligned: bool) -> list[Vector]:
    """`load(p, offset[, lanes[, count[, stride]]])`: reads the first `count` lanes of each row."""
    lanes, (count, stride) = out.lanes, (*args[3:], None, None)[:2]

    def strided(ptr: Vector, count: Argument, stride: Argument) -> Any:
        def one_by_one(_: object = None) -> Any:
            ptrs = lane_pointers(ptr, lanes, count, stride)
            return vectors.build_vector([p.like(_read(p, 1)) for p in ptrs]).value

        if ptr.on_gpu or not 0 < abs(stride.literal or 0) <= _MAX_SHUFFLED_STRIDE:
            return one_by_one()
        offsets = [lane * stride.literal for lane in range(lanes)]
        return _by_count(count, lanes, lambda: _shuffled(ptr, offsets), one_by_one)

    def row(ptr: Vector) -> Any:
        if count and stride:
            return strided(ptr, count, stride)
        full = functools.partial(_read, ptr, lanes, aligned)
        return _by_count(count, lanes, full, lambda n: _masked("load", ptr, first_lanes(n, lanes)))

    return [_typed(ptr, row(ptr)) for ptr in _addresses(args[0], args[1], out.rows)]


def _masked_type(pointer: Argument, offset: Argument, mask: Argument, *_: Argument) -> TileType:
    rows = max(pointer.type.rows, offset.type.rows, mask.type.rows)
    return TileType(pointer.type.dtype[:-1], rows, max(offset.type.lanes, mask.type.lanes))


@intrinsic(_masked_type)
def load_where(out: TileType, pointer: Argument, offset: Argument, *args: Argument) -> list[Vector]:
    """`load_where(p, offset, mask[, stride])`: a masked load, with a short literal stride or a unit
    one. Inactive lanes are zero."""
    mask, stride = args[0], args[1].literal if args[1:] else 1
    masks = mask.broadcast(out._replace(dtype="b8"))
    pairs = zip(_addresses(pointer, offset, out.rows), masks, strict=True)
    return [_strided_where(ptr, row, stride) for ptr, row in pairs]


def _strided_where(ptr: Vector, mask: Vector, stride: int) -> Vector:
    if stride == 0:
        element = _typed(ptr, _read(_or_zeros(ptr, mask.like(mask.any()), 1), 1))
        return mask.select(element.splat(mask.lanes), 0)
    if stride == 1:
        return masked_load(ptr, mask)
    if stride == -1:
        backwards = range(mask.lanes)[::-1]
        first = advance(ptr, ptr.lift(1 - mask.lanes, "i64"))
        return masked_load(first, mask.extract(backwards)).extract(backwards)
    span = range(mask.lanes * stride)
    spread = mask.concat(mask.lift(0)).extract(
        [mask.lanes if n % stride else n // stride for n in span]
    )
    return masked_load(ptr, spread).extract(span[::stride])


def masked_load(ptr: Vector, mask: Vector) -> Vector:
    """The elements from `ptr` on where `mask` holds, and zeros."""
    return _typed(ptr, _masked("load", ptr, mask))


def gather(out: TileType, pointer: Argument, offset: Argument, mask: Argument) -> list[Vector]:
    """`gather(p, offsets, mask)`: a masked gather. Inactive lanes are zero."""
    base, rows = pointer.scalar, []
    masks = mask.broadcast(out._replace(dtype="b8"))
    for offsets, holds in zip(offset.broadcast(out._replace(dtype="i64")), masks, strict=True):
        ptrs = [advance(base, offsets.extract([lane])) for lane in range(out.lanes)]
        if mask.literal is not True:
            ptrs = [_or_zeros(p, holds.extract([lane]), 1) for lane, p in enumerate(ptrs)]
        rows.append(_typed(base, vectors.build_vector([p.like(_read(p, 1)) for p in ptrs]).value))
    return rows


add("gather", _masked_type, gather)


@intrinsic(lambda pointer, _, *lanes: TileType(pointer.type.dtype[:-1], 1, len(lanes)))
def load_shuffled(
    _: TileType, pointer: Argument, offset: Argument, *lanes: Argument
) -> list[Vector]:
    """`load_shuffled(p, offset, *lanes)`: the elements `p[offset + lane]`, for literal `lanes`."""
    ptr = advance(pointer.scalar, offset.scalar)
    return [_typed(ptr, _shuffled(ptr, [lane.literal for lane in lanes]))]


@intrinsic(lambda pointer, *args: TileType(pointer.type.dtype[:-1], 1, args[2].type.lanes))
def load_or_gather(out: TileType, pointer: Argument, *args: Argument) -> list[Vector]:
    """`load_or_gather(p, first, is_contiguous, offsets, mask)`: a load at `first`, or a gather."""
    first, is_contiguous, offsets, mask = args
    ptr = advance(pointer.scalar, first.scalar)
    merged = if_else(
        ptr.builder,
        is_contiguous.scalar.value,
        lambda: _typed(ptr, _read(ptr, out.lanes)).value,
        lambda: gather(out, pointer, offsets, mask)[0].value,
    )
    return [ptr.like(merged, out.dtype)]


def _store(_: None, pointer: Argument, offset: Argument, *args: Argument, aligned: bool) -> None:
    """`store(p, offset, value[, lanes[, count[, stride]]])`: the inverse of `load`."""
    value, (count, stride) = args[0], (*args[2:], None, None)[:2]
    out, builder = load_type(pointer, offset, *args[1:]), pointer.builder
    dtype, lanes = _stored_as(pointer.scalar), out.lanes
    rows = [arithmetic.cast(row, dtype) for row in value.broadcast(out)]
    pairs = list(zip(_addresses(pointer, offset, out.rows), rows, strict=True))

    def full() -> None:
        for ptr, row in pairs:
            builder.store(row.value, ptr.value, align=_alignment(ptr, lanes**aligned))

    def tail(number: Vector) -> None:
        mask = first_lanes(number, lanes)
        for ptr, row in pairs:
            _masked("store", ptr, mask, row.value)

    if stride is None or count is None:
        _by_count(count, lanes, full, tail)
        return
    for lane in reversed(range(lanes)):  # lanes past the count hit the last element first
        step = arithmetic.minimum(count.scalar - 1, count.scalar.lift(lane)) * stride.scalar
        for ptr, row in pairs:
            builder.store(row.extract([lane]).value, advance(ptr, step).value)


# The aligned variants assume that each row starts at a multiple of its lane count.
for _suffix in ("", "_aligned"):
    add(f"load{_suffix}", load_type, functools.partial(_load, aligned=bool(_suffix)))
    add(f"store{_suffix}", lambda *_: None, functools.partial(_store, aligned=bool(_suffix)))


def _prefetch(ptr: Vector) -> None:
    hints = I32(0), I32(2), I32(1)  # read; into L2; data cache
    call(ptr.builder, "llvm.prefetch.p0", ir.VoidType(), ptr.value, *hints)


@intrinsic(lambda pointer, *_: pointer.type)
def prefetch(_: TileType, pointer: Argument, offset: Argument, step: Argument) -> list[Vector]:
    """`prefetch(p, offset, step)`: prefetches a cache line, and returns `p + step`."""
    _prefetch(advance(pointer.scalar, offset.scalar))
    return [advance(pointer.scalar, step.scalar)]


@intrinsic(lambda pointer, *_: pointer.type)
def prefetch_pages(_: TileType, pointer: Argument, step: Argument) -> list[Vector]:
    """`prefetch_pages(p, step)`: prefetches as much as `step` elements, and returns `p + step`.

    While `p` runs through a group of pages, this covers the next group, taking its pages in turn.
    Each is a stream for the hardware prefetcher, and one stream reaches only part of the bandwidth.
    """
    ptr, size = pointer.scalar, step.literal * bits(_stored_as(pointer.scalar)) // 8
    unit = min(max(1 << (size - 1).bit_length(), _LINE), _PAGE)
    address = ptr.like(ptr.builder.ptrtoint(ptr.value, I64), "u64")
    turn, group = address >> unit.bit_length() - 1, _PAGES * _PAGE
    within = (address & group - 1) >> _PAGES.bit_length() - 1 & -unit
    target = (address & -group) + group + (turn & _PAGES - 1) * _PAGE + within
    for line in range(0, unit, _LINE):
        _prefetch(ptr.like(ptr.builder.inttoptr((target + line).value, ptr.value.type)))
    return [advance(ptr, step.scalar)]


@intrinsic(lambda *_: None)
def require(_: None, error: Argument, holds: Argument, number: Argument) -> None:
    """`require(error, holds, number)`: sets the error flag to `number` if any lane fails."""
    builder, passed = error.builder, holds.scalar
    ptr, code = error.scalar.value, number.scalar.value
    for row in holds.rows[1:]:
        passed &= row
    with builder.if_then((~passed).any(), likely=False):
        builder.store(code, ptr)


@intrinsic(lambda _: TileType("b8"))
def is_clear(_: TileType, error: Argument) -> list[Vector]:
    """`is_clear(error)`: whether no thread has set the error flag yet."""
    flag = error.builder.load_atomic(error.scalar.value, "monotonic", 8, typ=I64)
    return [Vector(error.builder, flag, "i64").compare("==", 0)]
