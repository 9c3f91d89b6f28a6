"""The shape of a conveyor: a block that stays on its multiprocessor and takes tile after tile."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from jitnet.backends.cuda.codegen.gemm.config import (
    REGISTERS,
    Problem,
    TileConfig,
    is_plain,
    select_atom,
)
from jitnet.backends.cuda.targets import SM_COUNT, VECTOR, WARP, Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.kernel import Kernel

PRODUCERS, PRODUCER_REGISTERS = 128, 24
"""A warpgroup behind the tiling's threads. Two of its warps each fetch one factor."""
EPI_M, EPI_N, STRIP = 16, 64, 8
"""The rows and columns of a piece of the finished tile, and the columns of a strip of that."""
TENSOR_MAP_BYTES = 128
"""The size and the alignment of a tensor map, which tells the copy engine of a factor."""
_BOOKKEEPING = 512  # bytes for the maps while they are made, and for the barriers
_WORKING_REGISTERS = 56  # of a consumer, for addresses and for the piece in hand
_HEAVY_REGISTERS = 16  # and those without which a heavy epilogue spills

SHAPES = [(128, 256), (128, 192), (128, 128), (192, 192), (192, 128)]
"""The rows and columns to choose from. A warpgroup takes 64 rows."""
_MAX_STAGES = 8

# These are fitted to an H100's times, as those of `Problem.cycles` are.
_L2_BANDWIDTH = 49  # bytes a cycle
_START, _PER_TILE = 2000, 460  # cycles for a launch, and for each tile
_EPILOGUE = 0.85  # of the time that a tiling's epilogue takes
_SLACK = 1 / 3  # of an idle multiprocessor's share, which the others gain in power and bandwidth
_LONG_SIDE, _LARGE = 512, 1 << 30  # from where a factor is worth turning


class PersistentConfig(NamedTuple):
    """What a conveyor computes at once. The generated source starts with it."""

    tiling: TileConfig
    """Its threads are the consumers."""

    @property
    def registers(self) -> int:
        """Those of a consumer, once the producers have given theirs up."""
        threads = self.tiling.threads + PRODUCERS
        given = REGISTERS // threads // 8 * 8 * threads
        return (given - PRODUCERS * PRODUCER_REGISTERS) // self.tiling.threads // 8 * 8

    @property
    def spare_registers(self) -> int:
        """Those that can hold what the finished tile will be combined with."""
        return self.registers - self.tiling.accumulators - _WORKING_REGISTERS

    @property
    def strip_bytes(self) -> int:
        """The shared memory for a strip, and for a vector that staggers the banks."""
        return EPI_M * STRIP * (2 if self.tiling.downcasts else 4) + VECTOR

    @property
    def subtile_bytes(self) -> int:
        """That for a piece. Each warp has one, behind the stages."""
        return EPI_N // STRIP * self.strip_bytes

    @property
    def bookkeeping_start(self) -> int:
        """Where the pieces end."""
        tiling = self.tiling
        return tiling.stages * tiling.stage_bytes + tiling.threads // WARP * self.subtile_bytes

    @property
    def shared_bytes(self) -> int:
        """All the shared memory."""
        return self.bookkeeping_start + _BOOKKEEPING

    def cycles(self, problem: Problem) -> float:
        """Roughly, how long `problem` takes."""
        tiling, tiles = self.tiling, problem.tiles(self.tiling)
        step = max(tiling.step_cycles, tiling.stage_bytes / _L2_BANDWIDTH)
        epilogue = _EPILOGUE * tiling.m * tiling.n * problem.epilogue
        most, mean = -(-tiles // SM_COUNT), max(tiles / SM_COUNT, 1)
        tiles_per_sm = most - _SLACK * (most - mean)
        return _START + tiles_per_sm * (problem.steps(tiling) * step + epilogue + _PER_TILE)


def options(problem: Problem, like: TileConfig, target: Target) -> Iterator[PersistentConfig]:
    """The conveyors that `target` has for a product with the types and turns of `like`.

    There are none for a single step, or for float32 that is turned, which `wgmma` cannot read.
    """
    if not target.has_wgmma or like.atom == "fma" or problem.steps(like) < 2:
        return
    if like.itemsize > 2 and any(like.transposed[:2]):
        return
    for m, n in SHAPES:
        tiling = like._replace(atom="wgmma", m=m, n=n, threads=2 * m)
        free = target.shared_bytes - PersistentConfig(tiling._replace(stages=0)).shared_bytes
        config = PersistentConfig(
            tiling._replace(stages=min(free // tiling.stage_bytes, _MAX_STAGES))
        )
        if config.spare_registers >= _HEAVY_REGISTERS or not problem.costly_ops:
            yield config


def wants_k_major(kernel: Kernel, gemm: Contraction, target: Target) -> bool:
    """Whether a conveyor would repay copying the factors so that memory runs along the depth."""
    problem = Problem.of(kernel, gemm)
    is_tf32 = select_atom(kernel, gemm, target) == ("mma.sync", FLOAT32)
    is_large = min(problem.m, problem.n) >= _LONG_SIDE and math.prod(problem[:4]) >= _LARGE
    return target.has_wgmma and is_tf32 and is_large and is_plain(gemm)
