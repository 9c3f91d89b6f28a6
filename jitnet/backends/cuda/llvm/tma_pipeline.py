"""Intrinsics for the persistent GEMM: the mbarrier pipeline, and the epilogue's subtiles.

The steps of all of a block's tiles cycle through the stages. Each stage has a *full* barrier, on
which consumers wait, and an *empty* one, on which producers wait. A phase is named by its parity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE
from jitnet.backends.cuda.codegen.gemm.persistent_config import (
    EPI_N,
    PRODUCER_REGISTERS,
    STRIP,
    TENSOR_MAP_BYTES,
    PersistentConfig,
)
from jitnet.backends.cuda.llvm import ptx, tma
from jitnet.backends.cuda.llvm.mma import Wgmma
from jitnet.backends.cuda.llvm.shared_tile import A
from jitnet.backends.cuda.targets import WARP
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import I64, Vector, bits, build_vector

_FULL, _EMPTY = 0, 1


@functools.cache
def intrinsics(config: PersistentConfig) -> dict[str, Any]:
    """The names that source with this `PERSISTENT_CONFIG` may use."""
    pipe, tiling = _TmaPipeline(config), config.tiling
    acc, staged = TileType(tiling.acc_type, tiling.accumulators), tiling.staged_type
    typers: dict[Any, Callable[..., TileType | None]] = {
        pipe.make_tensor_map: lambda *_: TileType("u32"),
        pipe.stage_subtile: lambda *args: TileType(staged, args[2].type.rows, args[4].literal),
    }
    typers |= dict.fromkeys((pipe.first_mma, pipe.mma, pipe.mma_tail), lambda *_: acc)
    roles = pipe.init_barriers, dealloc_registers, pipe.alloc_registers
    typers |= dict.fromkeys((*roles, pipe.tma_load, pipe.producer_tail), lambda *_: None)
    return {f.__name__: tiles.define(f.__name__, typer, f) for f, typer in typers.items()}


def _word(arg: Argument) -> Vector:
    return cast(arg.scalar, "u32")


def dealloc_registers(_: None, context: Argument) -> None:
    """`dealloc_registers()`: the producers give up most of their registers."""
    ptx.ptx(context.builder, f"setmaxnreg.dec.sync.aligned.u32 {PRODUCER_REGISTERS};")


@dataclass(frozen=True)
class _TmaPipeline:
    """Each public method lowers the intrinsic of its name. It is first given the result type."""

    config: PersistentConfig

    def _atom(self, builder: Any) -> Wgmma:
        return Wgmma(self.config.tiling, ptx.special(builder, "tid"))

    def _map_staging(self, builder: Any, side: int) -> Vector:
        """Where an operand's tensor map is built. The pairs of barriers follow both."""
        start = self.config.bookkeeping_start + side * TENSOR_MAP_BYTES
        return ptx.shared_memory(builder) + start

    def _barrier(self, kind: int, step: Vector) -> tuple[Vector, Vector]:
        """The full or empty barrier of a step's stage, and the parity of its phase."""
        stages = step.lift(self.config.tiling.stages)
        phase = step.like(step.builder.udiv(step.value, stages.value))
        first = self._map_staging(step.builder, 2)
        return first + (step - phase * stages) * 16 + kind * 8, phase & 1

    def init_barriers(self, _: None, context: Argument) -> None:
        """`init_barriers()`: a full barrier counts both producers, an empty one all consumers."""
        builder, tiling = context.builder, self.config.tiling
        thread = ptx.special(builder, "tid")
        with builder.if_then((thread < tiling.stages).value):
            for kind, arrivals in ((_FULL, 2), (_EMPTY, tiling.threads // WARP)):
                tma.init_barrier(self._barrier(kind, thread)[0], arrivals)
        ptx.barrier(builder)

    def alloc_registers(self, _: None, context: Argument) -> None:
        """`alloc_registers()`: the consumers take the registers that the producers gave up."""
        ptx.ptx(context.builder, f"setmaxnreg.inc.sync.aligned.u32 {self.config.registers};")

    def _panels(self, side: int) -> tuple[int, int]:
        """The number of TMA boxes in an operand's tile, and the lines in each."""
        tiling = self.config.tiling
        size = (tiling.m, tiling.n)[side]
        return (size // tiling.k, tiling.k) if tiling.transposed[side] else (1, size)

    def make_tensor_map(self, _: TileType, side: Argument, *args: Argument) -> list[Vector]:
        """`make_tensor_map(side, base, *extents, *strides)`: builds one, and returns its slot."""
        (base, *sizes), tiling, rank = args, self.config.tiling, len(args) // 2
        strides = [size.scalar * tiling.itemsize for size in sizes[rank:]]
        address = base.scalar.like(base.builder.ptrtoint(base.scalar.value, I64), "u64")
        layout = tma.TensorLayout(tiling.dtype, address, list(map(_word, sizes[:rank])), strides)
        slot = tma.claim_slot(side.builder, side.literal)
        staging = self._map_staging(side.builder, side.literal)
        lines = (side.literal == A and self.config.box) or [(self._panels(side.literal)[1], 1)]
        tma.build_map(staging, layout, [(tiling.k, 1), *lines])
        tma.publish_map(slot, staging)
        return [slot]

    def tma_load(self, _: None, side: Argument, slot: Argument, *numbers: Argument) -> None:
        """`tma_load(side, slot, step, *origin)`: acquires a stage, and starts the copy into it."""
        step, along, *others = map(_word, numbers)
        (panels, lines), k = self._panels(side.literal), self.config.tiling.k
        (full, parity), empty = self._barrier(_FULL, step), self._barrier(_EMPTY, step)[0]
        tma.wait(empty, parity ^ 1)  # the phase before the first counts as complete
        tma.arrive_expect_tx(full, panels * lines * SMEM_LINE)
        start = self._atom(side.builder).operand(side.literal, step).start
        for panel in range(panels):
            origin = [along + panel * k, *others]
            tma.load(start + panel * lines * SMEM_LINE, slot.scalar, origin, full)

    def producer_tail(self, _: None, slot: Argument, last: Argument) -> None:
        """`producer_tail(slot, last)`: frees `slot`, once the `last` step has been consumed."""
        tma.wait(*self._barrier(_EMPTY, _word(last)))
        tma.free_slot(slot.scalar)

    def _issue(self, acc: list[Vector], step: Vector) -> list[Vector]:
        tma.wait(*self._barrier(_FULL, step))
        return self._atom(step.builder).mma(acc, step)

    def first_mma(self, _: TileType, step: Argument) -> list[Vector]:
        """`first_mma(step)`: waits for a tile's first stage, and issues its `wgmma`."""
        return self._issue([], _word(step))

    def mma(self, _: TileType, acc: Argument, step: Argument) -> list[Vector]:
        """`mma(acc, step)`: issues a later step's `wgmma`, and releases the stage before it."""
        started = self._issue(acc.rows, _word(step))
        ptx.wgmma_wait(step.builder, 1)
        tma.arrive(self._barrier(_EMPTY, _word(step) - 1)[0])
        return started

    def mma_tail(self, _: TileType, acc: Argument, last: Argument) -> list[Vector]:
        """`mma_tail(acc, last)`: waits for `acc`, and releases the stage of the `last` step."""
        finished = ptx.wait_acc(acc.rows)
        tma.arrive(self._barrier(_EMPTY, _word(last))[0])
        return finished

    def _staged_address(self, line: Vector, column: Vector) -> Vector:
        """The shared-memory address of an element of the warp's subtile."""
        builder, config, tiling = line.builder, self.config, self.config.tiling
        subtile = (ptx.special(builder, "tid") >> 5) * config.subtile_bytes
        strip = subtile + (column >> 3) * config.strip_bytes + tiling.stages * tiling.stage_bytes
        within = (line * STRIP + (column & STRIP - 1)) * (bits(tiling.staged_type) // 8)
        return ptx.shared_memory(builder) + strip + within

    def stage_subtile(self, out: TileType, acc: Argument, *where: Argument) -> list[Vector]:
        """`stage_subtile(acc, subtile, line, start, lanes)`: rows of it, via shared memory."""
        builder, (subtile, lines, start, _) = acc.builder, where
        thread, values = self._atom(builder).thread, acc.rows[subtile.literal * EPI_N // 2 :]
        address = self._staged_address(thread >> 2 & 7, (thread & 3) * 2)
        ptx.warp_barrier(builder)
        for pair in range(EPI_N // 4):  # the thread has two in each strip, eight lines apart
            strip, lower = divmod(pair, 2)
            offset = strip * self.config.strip_bytes + lower * STRIP * bits(out.dtype)
            value = cast(build_vector(values[2 * pair : 2 * pair + 2]), out.dtype)
            ptx.write(address, value, offset)
        ptx.warp_barrier(builder)
        addresses = (self._staged_address(cast(line, "u32"), _word(start)) for line in lines.rows)
        return [ptx.read(address, out.dtype, out.lanes) for address in addresses]
