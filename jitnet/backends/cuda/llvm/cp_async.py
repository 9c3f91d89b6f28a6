"""Intrinsics for the multistage GEMM: the `cp.async` pipeline, MMAs, and epilogue staging."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import PADDING, TileConfig
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.mma import ATOMS, MmaAtom
from jitnet.backends.cuda.llvm.shared_tile import swizzle
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.memory import advance
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import I64, Vector, bits, build_vector, from_words, words


@functools.cache
def intrinsics(tiling: TileConfig, target: Target) -> dict[str, Any]:
    """The names that source with this `TILE_CONFIG` may use."""
    pipe = _Pipeline(tiling, target)
    acc = TileType(tiling.acc_type, tiling.m * tiling.n // tiling.threads)
    typers: dict[Any, Callable[..., TileType | None]] = {
        pipe.swizzled: lambda line, _: TileType("u32", line.type.rows),
        pipe.load_staged: lambda x, _, n: TileType(tiling.staged_type, x.type.rows, n.literal),
    }
    typers |= dict.fromkeys((pipe.zero_acc, pipe.mma), lambda *_: acc)
    loads = pipe.cp_async, pipe.st_shared, pipe.cp_async_commit, pipe.cp_async_wait
    typers |= dict.fromkeys((*loads, pipe.wgmma_wait, pipe.stage_acc), lambda *_: None)
    functions = {f.__name__: tiles.define(f.__name__, typer, f) for f, typer in typers.items()}
    return functions | {"K_BLOCKS": ATOMS[tiling.atom][1]}


def _as_u32(arg: Argument, rows: int = 1) -> list[Vector]:
    """Casts an index to 32 bits, which is enough within shared memory."""
    return [cast(row, "u32") for row in arg.broadcast(TileType("i64", rows))]


@dataclass(frozen=True)
class _Pipeline:
    """Each public method lowers the intrinsic of its name. It is first given the result type."""

    tiling: TileConfig
    target: Target

    def _atom(self, builder: Any) -> MmaAtom:
        thread = ptx.special(builder, "tid") & self.tiling.threads - 1
        return ATOMS[self.tiling.atom][0](self.tiling, thread)

    def swizzled(self, out: TileType, line: Argument, chunk: Argument) -> list[Vector]:
        """`swizzled(line, chunk)`: the address of 16 bytes of shared memory."""
        memory, [number] = ptx.shared_memory(line.builder), _as_u32(chunk)
        return [memory + swizzle(row, number * VECTOR) for row in _as_u32(line, out.rows)]

    def cp_async(self, _: None, address: Argument, pointer: Argument, taken: Argument) -> None:
        """`cp_async(address, pointer, taken)`: starts to copy 16 bytes. `taken` is a mask, or a
        count of elements. What it leaves out is filled with zeros."""
        rows, unit = address.type.rows, VECTOR if taken.type.dtype == "b8" else self.tiling.itemsize
        sizes = [cast(row, "u32") * unit for row in taken.broadcast(taken.type._replace(rows=rows))]
        pointers = pointer.rows * (rows // pointer.type.rows)
        for row in zip(address.rows, pointers, sizes, strict=True):
            ptx.cp_async(*row, self.tiling.through_l1)

    def st_shared(self, _: None, address: Argument, value: Argument) -> None:
        """`st_shared(address, value)`: stores 16 bytes that the thread has computed."""
        out = TileType(self.tiling.dtype, address.type.rows, VECTOR // self.tiling.itemsize)
        for row in zip(address.rows, value.broadcast(out), strict=True):
            ptx.write(*row)

    def cp_async_commit(self, _: None, context: Argument) -> None:
        """`cp_async_commit()`: closes the group of a stage's copies."""
        if self.target.has_tensor_cores:
            ptx.ptx(context.builder, "cp.async.commit_group;")

    def cp_async_wait(self, _: None, context: Argument) -> None:
        """`cp_async_wait()`: waits until the oldest stage has landed and the next is free."""
        if self.target.has_tensor_cores:
            ptx.ptx(context.builder, f"cp.async.wait_group {self.tiling.lookahead - 1};")
        if self.tiling.atom == "wgmma":
            ptx.ptx(context.builder, "fence.proxy.async.shared::cta;")
        ptx.barrier(context.builder)

    def zero_acc(self, out: TileType, context: Argument) -> list[Vector]:
        """`zero_acc()`: the thread's accumulators, set to zero."""
        return [self._atom(context.builder).thread.lift(0, out.dtype)] * out.rows

    def mma(self, _: TileType, acc: Argument, *position: Argument) -> list[Vector]:
        """`mma(acc, step[, k_block])`: returns `acc + A @ B` for a stage, or one K block of it."""
        return self._atom(acc.builder).mma(acc.rows, *(_as_u32(x)[0] for x in position))

    def wgmma_wait(self, _: None, context: Argument) -> None:
        """`wgmma_wait()`: waits until `wgmma` has finished reading the stage to be refilled."""
        ptx.wgmma_wait(context.builder, self.tiling.in_flight)

    def _staged_address(self, line: Vector, along: Vector) -> Vector:
        length = self.tiling.m if self.tiling.transposed[2] else self.tiling.n
        size = bits(self.tiling.staged_type) // 8
        byte = along * size
        if size == 4:  # a swizzle, so that reads of 32 bytes have no bank conflicts
            byte ^= byte >> 3 & 16
        return ptx.shared_memory(line.builder) + (line * ((length + PADDING) * size) + byte)

    def stage_acc(self, _: None, acc: Argument) -> None:
        """`stage_acc(acc)`: writes the accumulators to shared memory, for `load_staged`."""
        builder, values, atom = acc.builder, acc.rows, self._atom(acc.builder)
        if self.tiling.atom == "wgmma":
            values = ptx.wait_acc(values)
        ptx.barrier(builder)
        order = -1 if self.tiling.transposed[2] else 1
        line, along = atom.origin()[::order]
        pairs: defaultdict[tuple[int, ...], list[Vector]] = defaultdict(list)
        for offset, value in zip(atom.offsets(), values, strict=True):
            down, across = offset[::order]
            pairs[down, across & -2].append(value)  # an odd column always follows its neighbour
        for (down, across), pair in pairs.items():
            address = self._staged_address(line + down, along + across)
            ptx.write(address, cast(build_vector(pair), self.tiling.staged_type))
        ptx.barrier(builder)

    def load_staged(self, out: TileType, line: Argument, *where: Argument) -> list[Vector]:
        """`load_staged(line, start, lanes)`: reads a vector of the staged output tile."""
        [first], most = _as_u32(where[0]), VECTOR * 8 // bits(out.dtype)

        def vector(row: Vector) -> Vector:
            if out.lanes == 1:
                return ptx.read(self._staged_address(row, first), out.dtype)
            addresses = (self._staged_address(row, first + n) for n in range(0, out.lanes, most))
            parts = (ptx.read(address, out.dtype, min(most, out.lanes)) for address in addresses)
            return from_words([word for part in parts for word in words(part)], out.dtype)

        return list(map(vector, _as_u32(line, out.rows)))


@tiles.intrinsic(lambda *_: None)
def prefetch_l2(_: None, pointer: Argument, offset: Argument) -> None:
    """`prefetch_l2(p, offset)`: starts to load an element's sector into the L2 cache."""
    address = pointer.builder.ptrtoint(advance(pointer.scalar, offset.scalar).value, I64)
    ptx.ptx(pointer.builder, "prefetch.L2 [$0];", [address])
