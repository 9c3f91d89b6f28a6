"""The shape of a contraction's tile, and the unit that multiplies it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitnet.backends.cuda.targets import SM_COUNT, Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import FLOAT32, DType, is_half, short_name
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, loads, walk
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.passes.canonicalize import is_costly
from jitnet.compiler.passes.mixed_precision import storage_type
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.shape_env import SIZE_HINT, estimate

SMEM_LINE = 128
"""The bytes along the depth that one step takes of each row and each column."""
PADDING = 8
"""Elements behind each line of the finished tile, which keep lines out of each other's banks."""

SHARED, REGISTERS = 226 << 10, 1 << 16
"""The bytes and the registers that the blocks on a multiprocessor share."""
SPARSEST = 64
"""A tile that is emptier than one part in this loses to plain loops."""

_SKINNY_N, _SKINNY_K, _SKINNY_BATCH = 4, 128, 8  # columns, depth and items
_L2_BANDWIDTH = 60  # bytes a cycle that each multiprocessor gets from the second-level cache
_LATENCY = 1700  # cycles from a fetch to its use, while all multiprocessors are fetching
_START = 580  # cycles for which a new block has nothing of its own to do
_STEP_ISSUE, _STEP_STALL = (
    90,
    105,
)  # cycles that a step takes from all blocks, and from its own alone


class TileConfig(NamedTuple):
    """What a block computes at once. The generated source starts with it."""

    atom: str
    """Who multiplies: "fma" by plain arithmetic, "mma.sync" or "wgmma" on tensor cores."""
    dtype: str
    m: int
    n: int
    threads: int
    stages: int
    """Steps that fit into shared memory together."""
    transposed: tuple[bool, bool, bool] = (False, False, False)
    """Whether memory runs along the rows of left, the columns of right, the rows of the result."""
    downcasts: bool = False
    """Whether the finished tile is rounded to the factors' half on its way to shared memory."""

    @property
    def itemsize(self) -> int:
        """The bytes of a factor's element."""
        return int(self.dtype[-2:]) // 8

    @property
    def k(self) -> int:
        """The elements that one step takes along the depth."""
        return SMEM_LINE // self.itemsize

    @property
    def stage_bytes(self) -> int:
        """The shared memory for one step of both factors."""
        return (self.m + self.n) * SMEM_LINE

    @property
    def shared_bytes(self) -> int:
        """The stages, whose memory then holds the finished tile."""
        lines, length = (self.n, self.m) if self.transposed[2] else (self.m, self.n)
        result = lines * (length + PADDING) * (2 if self.downcasts else max(self.itemsize, 4))
        return max(self.stages * self.stage_bytes, result)

    @property
    def step_cycles(self) -> float:
        """How long the arithmetic of a step takes at its full rate."""
        return self.m * self.n * SMEM_LINE / _RATES[self.atom]

    @property
    def in_flight(self) -> int:
        """The steps that the tensor cores may still be at when the next begins."""
        return int(self.atom == "wgmma" and self.stages > 3)

    @property
    def lookahead(self) -> int:
        """How many steps ahead of their use the factors are fetched."""
        return self.stages - 1 - self.in_flight

    @property
    def accumulators(self) -> int:
        """The registers in which a thread holds its part of the tile."""
        return self.m * self.n // self.threads * max(self.itemsize, 4) // 4

    @property
    def occupancy(self) -> int:
        """The blocks that should fit on a multiprocessor, which limits a thread's registers."""
        spare = {"fma": self.accumulators + 64, "mma.sync": self.accumulators, "wgmma": 32}[
            self.atom
        ]
        registers = self.threads * max(self.accumulators + spare, 128)
        return max(1, min(SHARED // (self.stages * self.stage_bytes), REGISTERS // registers))


SHAPES = {
    "fma": [
        (128, 128, 256, 3), (128, 64, 256, 3), (64, 64, 256, 3),
        (64, 32, 256, 4), (32, 64, 256, 4), (32, 32, 256, 4),
    ],
    "mma.sync": [
        (128, 256, 256, 3), (128, 128, 256, 3), (128, 64, 256, 4), (64, 64, 128, 4),
        (64, 32, 128, 5), (32, 64, 128, 5), (32, 32, 128, 6),
    ],
    "wgmma": [
        (128, 256, 256, 4), (128, 192, 256, 4), (128, 128, 256, 3), (128, 64, 256, 4),
        (64, 128, 128, 4), (64, 64, 128, 6), (64, 32, 128, 8),
    ],
}  # fmt: skip
"""For each engine, the rows, columns, threads and stages to choose from."""
_RATES = {"fma": 128 * 4, "mma.sync": 1280 * 2, "wgmma": 2048 * 2}
"""Multiply-adds a cycle on one multiprocessor, times the bytes of an element."""


def common_16bit_type(precision: Precision, *operands: Expr) -> DType | None:
    """The half that `precision` asks for, or else that all `operands` are."""
    [dtype, *others] = {build.unwidened(operand).dtype for operand in operands}
    return storage_type(precision) or (dtype if is_half(dtype) and not others else None)


def select_atom(kernel: Kernel, gemm: Contraction, target: Target) -> tuple[str, DType]:
    """The engine for `gemm`, and the type in which it takes the factors."""
    dtype = gemm.reduction.dtype
    if not target.has_tensor_cores or dtype != FLOAT32:
        return "fma", dtype
    if low := common_16bit_type(kernel.precision, gemm.a, gemm.b):
        return "wgmma" if target.has_wgmma else "mma.sync", low
    return "mma.sync" if kernel.precision == "tf32" else "fma", dtype


class Problem(NamedTuple):
    """The typical lengths of a contraction."""

    batch: int
    m: int
    n: int
    k: int
    costly_ops: int
    """The costly functions and the reads of whole tiles that follow the sum."""

    @classmethod
    def of(cls, kernel: Kernel, gemm: Contraction, symbol: int = SIZE_HINT) -> Problem:
        """The lengths of `gemm`, with each symbol counting as `symbol`."""
        batch = (axis for axis in kernel.axes if axis not in (*gemm.m, *gemm.n))
        after = walk(kernel.roots, lambda part: () if part is gemm.reduction else part.args)
        costly_ops = sum(is_costly(x) or (isinstance(x, Load) and len(x.free) > 1) for x in after)
        nests = batch, gemm.m, gemm.n, gemm.k
        lengths = (estimate(*(var.extent for var in nest), symbol=symbol) for nest in nests)
        return cls._make([*lengths, costly_ops])

    @property
    def is_skinny_gemm(self) -> bool:
        """Whether it is many shallow products, which would each fill a sliver of their tiles."""
        return self.n <= _SKINNY_N and self.k <= _SKINNY_K and self.batch >= _SKINNY_BATCH

    @property
    def epilogue(self) -> float:
        """The cycles for each element of a tile, once it is summed."""
        return 0.15 + 0.12 * self.costly_ops

    def steps(self, tiling: TileConfig) -> int:
        """How many each tile takes."""
        return -(-self.k // tiling.k)

    def tiles(self, tiling: TileConfig) -> int:
        """How many it has."""
        return self.batch * -(-self.m // tiling.m) * -(-self.n // tiling.n)

    def cycles(self, tiling: TileConfig) -> float:
        """Roughly, how long it takes. The constants are fitted to an H100's times."""
        steps, step = (
            self.steps(tiling),
            max(tiling.step_cycles, tiling.stage_bytes / _L2_BANDWIDTH),
        )
        if tiling.atom == "fma":  # a small tile reads shared memory more often
            step *= 1 + 24 / tiling.m + 24 / tiling.n
        step += _STEP_ISSUE
        work = steps * step + tiling.m * tiling.n * self.epilogue
        alone = work + _START + steps * max(_LATENCY / tiling.lookahead - step, _STEP_STALL)
        each = -(-self.tiles(tiling) // SM_COUNT)
        return max(each * work, math.ceil(each / tiling.occupancy) * alone)


def is_plain(gemm: Contraction) -> bool:
    """Whether it has one summed axis and no masks."""
    return len(gemm.k) == 1 and all(x.mask is TRUE for x in loads(gemm.reduction))


def options(
    kernel: Kernel, gemm: Contraction, target: Target, transposed: Sequence[bool] = ()
) -> Iterator[TileConfig]:
    """The tilings that `target` can run; none for a type or a shape that does not suit tiles.

    A factor that is `transposed` must fill whole lines.
    """
    atom, dtype = select_atom(kernel, gemm, target)
    problem = Problem.of(kernel, gemm)
    if gemm.reduction.dtype.itemsize < 4 or problem.m * problem.n * SPARSEST < 32 * 32:
        return
    if problem.is_skinny_gemm:
        return
    is_known = all(isinstance(var.extent, Const) for var in gemm.k)
    for shape in SHAPES[atom]:
        tiling = TileConfig(atom, short_name(dtype), *shape)
        useful = max(problem.steps(tiling) + 1, 2) if is_known else tiling.stages
        stages = min(tiling.stages, useful, target.shared_bytes // tiling.stage_bytes)
        tiling = tiling._replace(stages=stages)
        whole_lines = all(n % tiling.k == 0 for n, t in zip(shape, transposed, strict=False) if t)
        if whole_lines and _fits(tiling, target, is_plain(gemm)):
            yield tiling


def _fits(tiling: TileConfig, target: Target, plain: bool) -> bool:
    """Whether there are the memory and the registers. Factors that are not plain take more."""
    either_way = (
        tiling._replace(transposed=(False, False, transposed)) for transposed in (False, True)
    )
    if tiling.stages < 2 or max(x.shared_bytes for x in either_way) > target.shared_bytes:
        return False
    registers = min(REGISTERS // (tiling.threads * tiling.occupancy), 255)
    spills = tiling.accumulators + (32 if plain else 64) > registers
    return not spills and (tiling.itemsize < 8 or tiling.accumulators <= 32)
