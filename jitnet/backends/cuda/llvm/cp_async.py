"""The words in which a contraction's source speaks of its tile."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import PADDING, TileConfig
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.mma import ATOMS, MmaAtom, swizzle
from jitnet.backends.cuda.llvm.ptx import from_words, words
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import Vector, bits, build_vector


@functools.cache
def intrinsics(tiling: TileConfig, target: Target) -> dict[str, Any]:
    """The names that a kernel with `tiling` may use."""
    pipeline = _Pipeline(tiling, target)
    acc = TileType(pipeline.acc_type, tiling.m * tiling.n // tiling.threads)

    def load_staged(line: Argument, start: Argument, lanes: Argument) -> TileType:
        return TileType(pipeline.result, line.type.rows, lanes.literal)

    table: dict[str, Any] = {
        "swizzled": (lambda line, _: TileType("u32", line.type.rows), pipeline.swizzled),
        "zero_acc": (lambda: acc, pipeline.zero_acc),
        "mma": (lambda *_: acc, pipeline.mma),
        "load_staged": (load_staged, pipeline.load_staged),
    }
    for action in (
        pipeline.cp_async,
        pipeline.st_shared,
        pipeline.cp_async_commit,
        pipeline.cp_async_wait,
        pipeline.wgmma_wait,
        pipeline.stage_acc,
    ):
        table[action.__name__] = lambda *_: None, action
    functions = {name: tiles.define(name, *definition) for name, definition in table.items()}
    return functions | {"K_BLOCKS": ATOMS[tiling.atom][1]}


def _as_u32(arg: Argument, rows: int = 1) -> list[Vector]:
    """An integer argument in 32 bits, which is all that a place in a tile needs."""
    return [cast(row, "u32") for row in arg.broadcast(TileType("i64", rows))]


@dataclass(frozen=True)
class _Pipeline:
    """Each method lowers the function of its name, and is first given the form of its result."""

    tiling: TileConfig
    target: Target

    @property
    def acc_type(self) -> str:
        return "f32" if self.tiling.itemsize < 4 else self.tiling.dtype

    @property
    def result(self) -> str:
        return self.tiling.dtype if self.tiling.downcasts else self.acc_type

    def _atom(self, builder: Any) -> MmaAtom:
        thread = ptx.special(builder, "tid") & self.tiling.threads - 1
        return ATOMS[self.tiling.atom][0](self.tiling, thread)

    def swizzled(self, form: TileType, line: Argument, chunk: Argument) -> list[Vector]:
        """`swizzled(line, chunk)`: the address of 16 bytes of shared memory."""
        memory, [number] = ptx.shared_memory(line.builder), _as_u32(chunk)
        return [memory + swizzle(row, number * VECTOR) for row in _as_u32(line, form.rows)]

    def cp_async(self, _: None, address: Argument, pointer: Argument, mask: Argument) -> None:
        """`cp_async(address, pointer, mask)`: starts to fetch a vector, or zeros."""
        rows = address.type.rows
        pointers = pointer.rows * (rows // pointer.type.rows)
        for row in zip(address.rows, pointers, mask.broadcast(TileType("b8", rows)), strict=True):
            ptx.cp_async(*row)

    def st_shared(self, _: None, address: Argument, value: Argument) -> None:
        """`st_shared(address, value)`: stores a vector that the thread has worked out."""
        form = TileType(self.tiling.dtype, address.type.rows, VECTOR // self.tiling.itemsize)
        for row in zip(address.rows, value.broadcast(form), strict=True):
            ptx.write(*row)

    def cp_async_commit(self, _: None, context: Argument) -> None:
        """`cp_async_commit()`: ends the fetching of a step."""
        if self.target.has_tensor_cores:
            ptx.ptx(context.builder, "cp.async.commit_group;")

    def cp_async_wait(self, _: None, context: Argument) -> None:
        """`cp_async_wait()`: waits until the oldest stage has landed and the next is free."""
        if self.target.has_tensor_cores:
            ptx.ptx(context.builder, f"cp.async.wait_group {self.tiling.lookahead - 1};")
        if self.tiling.atom == "wgmma":
            ptx.ptx(context.builder, "fence.proxy.async.shared::cta;")
        ptx.barrier(context.builder)

    def zero_acc(self, form: TileType, context: Argument) -> list[Vector]:
        """`zero_acc()`: the thread's share of a tile of zeros."""
        return [self._atom(context.builder).thread.lift(0, form.dtype)] * form.rows

    def mma(self, _: TileType, acc: Argument, *position: Argument) -> list[Vector]:
        """`mma(acc, step[, k_block])`: `acc` with more products added."""
        return self._atom(acc.builder).mma(acc.rows, *(_as_u32(x)[0] for x in position))

    def wgmma_wait(self, _: None, context: Argument) -> None:
        """`wgmma_wait()`: waits until `wgmma` has finished reading the stage to be refilled."""
        ptx.wgmma_wait(context.builder, self.tiling.in_flight)

    def _staged_address(self, line: Vector, along: Vector) -> Vector:
        length = self.tiling.m if self.tiling.transposed[2] else self.tiling.n
        size = bits(self.result) // 8
        byte = along * size
        if size == 4:  # threads that each read 32 bytes then meet no bank twice
            byte ^= byte >> 3 & 16
        return ptx.shared_memory(line.builder) + (line * ((length + PADDING) * size) + byte)

    def stage_acc(self, _: None, acc: Argument) -> None:
        """`stage_acc(acc)`: writes the accumulators to shared memory, for `load_staged`."""
        builder, values, atom = acc.builder, acc.rows, self._atom(acc.builder)
        if self.tiling.atom == "wgmma":
            finished = ptx.wgmma_wait(builder, 0, [x.value for x in values])
            values = list(map(values[0].like, finished))
        ptx.barrier(builder)
        order = -1 if self.tiling.transposed[2] else 1
        line, along = atom.origin()[::order]
        pairs: defaultdict[tuple[int, ...], list[Vector]] = defaultdict(list)
        for offset, value in zip(atom.offsets(), values, strict=True):
            down, across = offset[::order]
            pairs[down, across & -2].append(value)  # an odd one always follows its neighbour
        for (down, across), pair in pairs.items():
            address = self._staged_address(line + down, along + across)
            ptx.write(address, cast(build_vector(pair), self.result))
        ptx.barrier(builder)

    def load_staged(
        self, form: TileType, line: Argument, start: Argument, _: Argument
    ) -> list[Vector]:
        """`load_staged(line, start, lanes)`: a stretch of the finished tile."""
        [first], most = _as_u32(start), VECTOR * 8 // bits(form.dtype)

        def vector(row: Vector) -> Vector:
            if form.lanes * bits(form.dtype) < 32:  # a lone half
                word = ptx.read(self._staged_address(row, first & -2), "u32")
                return (word >> (first & 1) * 16).instruction("trunc", form.dtype)
            addresses = (self._staged_address(row, first + n) for n in range(0, form.lanes, most))
            pieces = (ptx.read(address, form.dtype, min(most, form.lanes)) for address in addresses)
            return from_words([word for piece in pieces for word in words(piece)], form.dtype)

        return list(map(vector, _as_u32(line, form.rows)))
