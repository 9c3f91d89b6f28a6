"""The words in which a contraction's source speaks of its tile."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import PADDING, Tiling
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.mma import ENGINES, Engine, swizzle
from jitnet.backends.cuda.llvm.ptx import from_words, words
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import Vector, bits, build_vector


@functools.cache
def vocabulary(tiling: Tiling, target: Target) -> dict[str, Any]:
    """The names that a kernel with `tiling` may use."""
    pipeline = _Pipeline(tiling, target)
    sums = TileType(pipeline.total, tiling.rows * tiling.columns // tiling.threads)

    def spilled(line: Argument, start: Argument, lanes: Argument) -> TileType:
        return TileType(pipeline.result, line.type.rows, lanes.literal)

    table: dict[str, Any] = {
        "swizzled": (lambda line, _: TileType("u32", line.type.rows), pipeline.swizzled),
        "no_sums": (lambda: sums, pipeline.no_sums),
        "multiply": (lambda *_: sums, pipeline.multiply),
        "spilled": (spilled, pipeline.spilled),
    }
    for action in (
        pipeline.copy,
        pipeline.put,
        pipeline.commit,
        pipeline.arrive,
        pipeline.retire,
        pipeline.spill,
    ):
        table[action.__name__] = lambda *_: None, action
    functions = {name: tiles.define(name, *definition) for name, definition in table.items()}
    return functions | {"PARTS": ENGINES[tiling.engine][1]}


def _narrowed(arg: Argument, rows: int = 1) -> list[Vector]:
    """An integer argument in 32 bits, which is all that a place in a tile needs."""
    return [cast(row, "u32") for row in arg.broadcast(TileType("i64", rows))]


@dataclass(frozen=True)
class _Pipeline:
    """Each method lowers the function of its name, and is first given the form of its result."""

    tiling: Tiling
    target: Target

    @property
    def total(self) -> str:
        return "f32" if self.tiling.itemsize < 4 else self.tiling.dtype

    @property
    def result(self) -> str:
        return self.tiling.dtype if self.tiling.rounds else self.total

    def _engine(self, builder: Any) -> Engine:
        thread = ptx.special(builder, "tid") & self.tiling.threads - 1
        return ENGINES[self.tiling.engine][0](self.tiling, thread)

    def swizzled(self, form: TileType, line: Argument, chunk: Argument) -> list[Vector]:
        """`swizzled(line, chunk)`: the address of 16 bytes of shared memory."""
        memory, [number] = ptx.shared_memory(line.builder), _narrowed(chunk)
        return [memory + swizzle(row, number * VECTOR) for row in _narrowed(line, form.rows)]

    def copy(self, _: None, place: Argument, pointer: Argument, mask: Argument) -> None:
        """`copy(place, pointer, mask)`: starts to fetch a vector, or zeros."""
        rows = place.type.rows
        pointers = pointer.rows * (rows // pointer.type.rows)
        for row in zip(place.rows, pointers, mask.broadcast(TileType("b8", rows)), strict=True):
            ptx.copy(*row)

    def put(self, _: None, place: Argument, value: Argument) -> None:
        """`put(place, value)`: stores a vector that the thread has worked out."""
        form = TileType(self.tiling.dtype, place.type.rows, VECTOR // self.tiling.itemsize)
        for row in zip(place.rows, value.broadcast(form), strict=True):
            ptx.write(*row)

    def commit(self, _: None, context: Argument) -> None:
        """`commit()`: ends the fetching of a step."""
        if self.target.has_tensor_cores:
            ptx.ptx(context.builder, "cp.async.commit_group;")

    def arrive(self, _: None, context: Argument) -> None:
        """`arrive()`: waits until the oldest step is there, and the stage to be filled is free."""
        if self.target.has_tensor_cores:
            ptx.ptx(context.builder, f"cp.async.wait_group {self.tiling.ahead - 1};")
        if self.tiling.engine == "warpgroups":
            ptx.ptx(context.builder, "fence.proxy.async.shared::cta;")
        ptx.barrier(context.builder)

    def no_sums(self, form: TileType, context: Argument) -> list[Vector]:
        """`no_sums()`: the thread's share of a tile of zeros."""
        return [self._engine(context.builder).thread.lift(0, form.dtype)] * form.rows

    def multiply(self, _: TileType, sums: Argument, *position: Argument) -> list[Vector]:
        """`multiply(sums, step[, part])`: `sums` with more products added."""
        return self._engine(sums.builder).multiply(sums.rows, *(_narrowed(x)[0] for x in position))

    def retire(self, _: None, context: Argument) -> None:
        """`retire()`: waits for the tensor cores to be done with the stage to be filled next."""
        ptx.await_products(context.builder, self.tiling.running)

    def _spill_place(self, line: Vector, along: Vector) -> Vector:
        length = self.tiling.rows if self.tiling.turned[2] else self.tiling.columns
        size = bits(self.result) // 8
        byte = along * size
        if size == 4:  # threads that each read 32 bytes then meet no bank twice
            byte ^= byte >> 3 & 16
        return ptx.shared_memory(line.builder) + (line * ((length + PADDING) * size) + byte)

    def spill(self, _: None, sums: Argument) -> None:
        """`spill(sums)`: lays the finished tile out in shared memory, for `spilled` to read."""
        builder, values, engine = sums.builder, sums.rows, self._engine(sums.builder)
        if self.tiling.engine == "warpgroups":
            finished = ptx.await_products(builder, 0, [x.value for x in values])
            values = list(map(values[0].like, finished))
        ptx.barrier(builder)
        order = -1 if self.tiling.turned[2] else 1
        line, along = engine.corner()[::order]
        pairs: defaultdict[tuple[int, ...], list[Vector]] = defaultdict(list)
        for offset, value in zip(engine.offsets(), values, strict=True):
            down, across = offset[::order]
            pairs[down, across & -2].append(value)  # an odd one always follows its neighbour
        for (down, across), pair in pairs.items():
            place = self._spill_place(line + down, along + across)
            ptx.write(place, cast(build_vector(pair), self.result))
        ptx.barrier(builder)

    def spilled(self, form: TileType, line: Argument, start: Argument, _: Argument) -> list[Vector]:
        """`spilled(line, start, lanes)`: a stretch of the finished tile."""
        [first], most = _narrowed(start), VECTOR * 8 // bits(form.dtype)

        def stretch(row: Vector) -> Vector:
            if form.lanes * bits(form.dtype) < 32:  # a lone half
                word = ptx.read(self._spill_place(row, first & -2), "u32")
                return (word >> (first & 1) * 16).instruction("trunc", form.dtype)
            places = (self._spill_place(row, first + n) for n in range(0, form.lanes, most))
            pieces = (ptx.read(place, form.dtype, min(most, form.lanes)) for place in places)
            return from_words([word for piece in pieces for word in words(piece)], form.dtype)

        return list(map(stretch, _narrowed(line, form.rows)))
