"""Tile sizes, register budget and cost model of the persistent, warp-specialized sm_90 GEMM."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from jitnet.backends.cuda.codegen.gemm.config import Problem, TileConfig, is_plain, select_atom
from jitnet.backends.cuda.targets import REGISTERS, VECTOR, WARP, Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS

PRODUCER_THREADS, PRODUCER_REGISTERS = 128, 24
"""The producer warpgroup follows the consumers. Two of its warps each load one operand."""
EPI_M, EPI_N, STRIP = 16, 64, 8
"""A warp's epilogue subtile. In shared memory it lies in strips of `STRIP` columns."""
TENSOR_MAP_BYTES = 128
"""The size and the alignment of a TMA descriptor."""
_BOOKKEEPING = 512  # bytes for building the tensor maps, and for the mbarriers
_WORKING_REGISTERS = 56  # of a consumer, for addresses and the current subtile
_HEAVY_REGISTERS = 16  # extra, without which a costly epilogue spills

SHAPES = [(128, 256), (128, 192), (128, 128), (192, 192), (192, 128), (256, 64)]
"""The candidate (m, n). Each consumer warpgroup takes 64 rows."""
_MAX_STAGES = 8

# These are fitted to an H100's times, as those of `Problem.cycles` are.
_L2_BANDWIDTH = 49  # bytes per cycle and SM
_START, _PER_TILE = 2000, 460  # cycles for a launch, and for each tile
_EPILOGUE = 0.85  # relative to the multistage kernel's
_SLACK = 1 / 3  # of an idle SM's share, which the others gain in power and bandwidth


class PersistentConfig(NamedTuple):
    """The configuration of a persistent GEMM. It heads the generated source."""

    tiling: TileConfig
    """Its `threads` are the consumers."""
    box: tuple[tuple[int, int], ...] = ()
    """For a convolution, the shape of A's tile in pixels: see `TmaGemm`."""

    @property
    def registers(self) -> int:
        """The registers per consumer thread, after `setmaxnreg` has taken the producers'."""
        threads = self.tiling.threads + PRODUCER_THREADS
        given = REGISTERS // threads // 8 * 8 * threads
        return (given - PRODUCER_THREADS * PRODUCER_REGISTERS) // self.tiling.threads // 8 * 8

    @property
    def spare_registers(self) -> int:
        """The registers left over for prefetching the epilogue's inputs."""
        return self.registers - self.tiling.accumulators - _WORKING_REGISTERS

    @property
    def strip_bytes(self) -> int:
        """The shared memory for a strip, padded by a vector against bank conflicts."""
        return EPI_M * STRIP * (2 if self.tiling.downcasts else 4) + VECTOR

    @property
    def subtile_bytes(self) -> int:
        """The shared memory for a subtile. Each consumer warp has one, after the stages."""
        return EPI_N // STRIP * self.strip_bytes

    @property
    def bookkeeping_start(self) -> int:
        """The offset of the tensor maps and mbarriers, after the subtiles."""
        tiling = self.tiling
        return tiling.stages * tiling.stage_bytes + tiling.threads // WARP * self.subtile_bytes

    @property
    def shared_bytes(self) -> int:
        return self.bookkeeping_start + _BOOKKEEPING

    def cycles(self, problem: Problem, target: Target) -> float:
        """Estimates the run time of `problem`."""
        tiling, tiles = self.tiling, problem.tiles(self.tiling)
        step = max(tiling.step_cycles, tiling.stage_bytes / _L2_BANDWIDTH)
        epilogue = _EPILOGUE * tiling.m * tiling.n * problem.epilogue
        most, mean = -(-tiles // target.sm_count), max(tiles / target.sm_count, 1)
        tiles_per_sm = most - _SLACK * (most - mean)
        return _START + tiles_per_sm * (problem.steps(tiling) * step + epilogue + _PER_TILE)


def options(problem: Problem, like: TileConfig, target: Target) -> Iterator[PersistentConfig]:
    """Yields the configurations that `target` can run, with the type and layouts of `like`.

    There are none for a single step, or for MN-major tf32, which `wgmma` cannot read.
    """
    if not target.has_wgmma or like.atom == "fma" or problem.steps(like) < 2:
        return
    if like.itemsize > 2 and any(like.transposed[:2]):
        return
    for m, n in OPTIONS.persistent_tiles or SHAPES:
        tiling = like._replace(atom="wgmma", m=m, n=n, threads=2 * m)
        free = target.shared_bytes - PersistentConfig(tiling._replace(stages=0)).shared_bytes
        stages = min(free // tiling.stage_bytes, _MAX_STAGES)
        config = PersistentConfig(tiling._replace(stages=stages))
        if config.spare_registers >= _HEAVY_REGISTERS or not problem.costly_ops:
            yield config


def wants_k_major(kernel: Kernel, gemm: Contraction, target: Target) -> bool:
    """True for bytes, and for tf32 that is large enough to repay a transpose for `wgmma`."""
    atom, dtype = select_atom(kernel, gemm, target)
    if dtype.itemsize == 1:
        return True
    is_tf32 = atom == "mma.sync" and dtype == FLOAT32
    return target.has_wgmma and is_tf32 and is_large(Problem.of(kernel, gemm)) and is_plain(gemm)


def is_large(problem: Problem) -> bool:
    """Whether `problem` gains more from faster loads than a copy of an operand costs."""
    side = OPTIONS.large_gemm_side
    return min(problem.m, problem.n) >= side and math.prod(problem[:4]) >= (2 * side) ** 3
