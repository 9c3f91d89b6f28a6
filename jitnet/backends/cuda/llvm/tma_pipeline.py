"""The words in which a conveyor's source speaks of its stages, and of its finished tile.

The steps of all of a block's tiles go round the stages. Each stage has a barrier that opens when it
is *full*, and one that opens when it is *empty* again. A round is named by its parity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import LINE
from jitnet.backends.cuda.codegen.gemm.persistent_config import (
    MAP_BYTES,
    PRODUCER_REGISTERS,
    STRIP,
    WIDTH,
    Conveyor,
)
from jitnet.backends.cuda.llvm import ptx, tma
from jitnet.backends.cuda.llvm.mma import Warpgroups
from jitnet.backends.cuda.targets import WARP
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import I64, Vector, bits, build_vector

_FULL, _EMPTY = 0, 1


@functools.cache
def vocabulary(conveyor: Conveyor) -> dict[str, Any]:
    """The names that a kernel with `conveyor` may use."""
    belt, sums = _Belt(conveyor), TileType("f32", conveyor.tiling.sums)
    typers: dict[Any, Callable[..., TileType | None]] = {
        belt.describe: lambda *_: TileType("u32"),
        belt.spilled: lambda *args: TileType(belt.result, args[2].type.rows, args[4].literal),
    }
    typers |= dict.fromkeys((belt.begin, belt.multiply, belt.awaited), lambda *_: sums)
    roles = belt.set_up, lend_registers, belt.claim_registers, await_kernels, admit_kernels
    typers |= dict.fromkeys((*roles, belt.request, belt.vacate), lambda *_: None)
    return {f.__name__: tiles.define(f.__name__, typer, f) for f, typer in typers.items()}


def _word(arg: Argument) -> Vector:
    return cast(arg.scalar, "u32")


def _address(pointer: Argument) -> Vector:
    return pointer.scalar.like(pointer.builder.ptrtoint(pointer.scalar.value, I64), "u64")


def await_kernels(_: None, waits: Argument) -> None:
    """`await_kernels(waits)`: waits for the end of the kernels before this one, if it must."""
    ptx.await_kernels(waits.builder, (waits.scalar > 0).value)


def admit_kernels(_: None, context: Argument) -> None:
    """`admit_kernels()`: lets the next one be set up."""
    ptx.admit_kernels(context.builder)


def lend_registers(_: None, context: Argument) -> None:
    """`lend_registers()`: the producers keep only a few."""
    ptx.ptx(context.builder, f"setmaxnreg.dec.sync.aligned.u32 {PRODUCER_REGISTERS};")


@dataclass(frozen=True)
class _Belt:
    """Each method lowers the function of its name, and is first given the form of its result."""

    conveyor: Conveyor

    @property
    def result(self) -> str:
        tiling = self.conveyor.tiling
        return tiling.dtype if tiling.rounds else "f32"

    def _engine(self, builder: Any) -> Warpgroups:
        return Warpgroups(self.conveyor.tiling, ptx.special(builder, "tid"))

    def _draft(self, builder: Any, side: int) -> Vector:
        """Where a factor's map is made. The barriers lie behind both, in pairs."""
        start = self.conveyor.bookkeeping_start + side * MAP_BYTES
        return ptx.shared_memory(builder) + start

    def _barrier(self, kind: int, step: Vector) -> tuple[Vector, Vector]:
        """One of the barriers of a step's stage, and the parity of its round."""
        stages = step.lift(self.conveyor.tiling.stages)
        rounds = step.like(step.builder.udiv(step.value, stages.value))
        return self._draft(step.builder, 2) + (step - rounds * stages) * 16 + kind * 8, rounds & 1

    def set_up(self, _: None, context: Argument) -> None:
        """`set_up()`: makes the barriers. Two producers fill a stage, and all warps empty it."""
        builder, tiling = context.builder, self.conveyor.tiling
        thread = ptx.special(builder, "tid")
        with builder.if_then((thread < tiling.stages).value):
            for kind, arrivals in ((_FULL, 2), (_EMPTY, tiling.threads // WARP)):
                tma.make_barrier(self._barrier(kind, thread)[0], arrivals)
        ptx.barrier(builder)

    def claim_registers(self, _: None, context: Argument) -> None:
        """`claim_registers()`: the consumers take those that the producers lend."""
        text = f"setmaxnreg.inc.sync.aligned.u32 {self.conveyor.registers};"
        ptx.ptx(context.builder, text)

    def _panels(self, side: int) -> tuple[int, int]:
        """How many a factor's part of a stage has, and the lines of each."""
        tiling = self.conveyor.tiling
        size = (tiling.rows, tiling.columns)[side]
        return (size // tiling.depth, tiling.depth) if tiling.turned[side] else (1, size)

    def describe(
        self, _: TileType, side: Argument, base: Argument, *sizes: Argument
    ) -> list[Vector]:
        """`describe(side, base, *extents, *strides)`: the slot of a new map of a factor."""
        builder, tiling, rank = side.builder, self.conveyor.tiling, (len(sizes) + 1) // 2
        strides = [size.scalar * tiling.itemsize for size in sizes[rank:]]
        layout = tma.Layout(tiling.dtype, _address(base), list(map(_word, sizes[:rank])), strides)
        slot, draft = tma.claim_slot(builder, side.literal), self._draft(builder, side.literal)
        tma.draft_map(draft, layout, (tiling.depth, self._panels(side.literal)[1]))
        tma.publish_map(slot, draft)
        return [slot]

    def request(self, _: None, side: Argument, slot: Argument, *numbers: Argument) -> None:
        """`request(side, slot, step, *corner)`: has a factor's step copied, once there is room."""
        step, along, *others = map(_word, numbers)
        (panels, lines), depth = self._panels(side.literal), self.conveyor.tiling.depth
        (full, parity), empty = self._barrier(_FULL, step), self._barrier(_EMPTY, step)[0]
        tma.wait(empty, parity ^ 1)  # the round before the first counts as over
        tma.expect(full, panels * lines * LINE)
        start = self._engine(side.builder).start(side.literal, step)
        for panel in range(panels):
            corner = [along + panel * depth, *others]
            tma.copy(start + panel * lines * LINE, slot.scalar, corner, full)

    def vacate(self, _: None, slot: Argument, last: Argument) -> None:
        """`vacate(slot, last)`: gives `slot` back, once the `last` step has been used."""
        tma.wait(*self._barrier(_EMPTY, _word(last)))
        tma.free_slot(slot.scalar)

    def _started(self, sums: list[Vector], step: Vector) -> list[Vector]:
        tma.wait(*self._barrier(_FULL, step))
        return self._engine(step.builder).multiply(sums, step)

    def begin(self, _: TileType, step: Argument) -> list[Vector]:
        """`begin(step)`: starts on the products of a tile's first step, once that has arrived."""
        return self._started([], _word(step))

    def multiply(self, _: TileType, sums: Argument, step: Argument) -> list[Vector]:
        """`multiply(sums, step)`: starts to add another's, and frees the stage before it."""
        started = self._started(sums.rows, _word(step))
        ptx.await_products(step.builder, 1)
        tma.arrive(self._barrier(_EMPTY, _word(step) - 1)[0])
        return started

    def awaited(self, _: TileType, sums: Argument, last: Argument) -> list[Vector]:
        """`awaited(sums, last)`: `sums` after the `last` step, whose stage is then freed."""
        finished = ptx.await_products(sums.builder, 0, [x.value for x in sums.rows])
        tma.arrive(self._barrier(_EMPTY, _word(last))[0])
        return list(map(sums.scalar.like, finished))

    def _place(self, line: Vector, column: Vector) -> Vector:
        """Where an element of the warp's piece lies."""
        builder, conveyor, tiling = line.builder, self.conveyor, self.conveyor.tiling
        piece = (ptx.special(builder, "tid") >> 5) * conveyor.piece_bytes
        strip = piece + (column >> 3) * conveyor.strip_bytes + tiling.stages * tiling.stage_bytes
        within = (line * STRIP + (column & STRIP - 1)) * (bits(self.result) // 8)
        return ptx.shared_memory(builder) + strip + within

    def spilled(self, form: TileType, sums: Argument, *where: Argument) -> list[Vector]:
        """`spilled(sums, piece, line, start, lanes)`: stretches of the lines of a piece."""
        builder, (piece, lines, start, _) = sums.builder, where
        thread, values = self._engine(builder).thread, sums.rows[piece.literal * WIDTH // 2 :]
        place = self._place(thread >> 2 & 7, (thread & 3) * 2)
        ptx.warp_barrier(builder)
        for pair in range(WIDTH // 4):  # the thread has two in each strip, eight lines apart
            strip, lower = divmod(pair, 2)
            offset = strip * self.conveyor.strip_bytes + lower * STRIP * bits(self.result)
            value = cast(build_vector(values[2 * pair : 2 * pair + 2]), self.result)
            ptx.write(place, value, offset)
        ptx.warp_barrier(builder)
        places = (self._place(cast(line, "u32"), _word(start)) for line in lines.rows)
        return [ptx.read(place, form.dtype, form.lanes) for place in places]
