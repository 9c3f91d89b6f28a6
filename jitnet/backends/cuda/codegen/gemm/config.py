"""Tile configurations for the multistage GEMM, the choice of MMA atom, and their cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitnet.backends.cuda.targets import REGISTERS, Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import is_costly
from jitnet.compiler.ir.dtypes import FLOAT32, INT8, INT32, DType, is_half, short_name
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, loads, walk
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.mixed_precision import storage_type
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.shape_env import SIZE_HINT, estimate
from jitnet.compiler.symbolic.value_ranges import byte_type, value_range

SMEM_LINE = 128
"""The bytes in a line of swizzled shared memory, and so along K in one step of the mainloop."""
PADDING = 8
"""Elements after each line of the staged output tile, against bank conflicts."""

SPARSEST = 64
"""A tile less than 1 / SPARSEST full is slower than plain loops."""

_SHORT_K = 256
_SKINNY_N, _SKINNY_K, _SKINNY_BATCH = 4, 128, 8
_L2_BANDWIDTH = 60  # bytes per cycle and SM
_LATENCY = 1700  # cycles from a global load to its use, while all SMs are loading
_START = 580  # cycles before a new block has data to work on
_STEP_ISSUE, _STEP_STALL = 90, 105  # cycles per step that cost the whole SM, and only the block


class TileConfig(NamedTuple):
    """An `m` x `n` x `k` block tile and its pipeline. It heads the generated source."""

    atom: str
    """The MMA atom: "fma" on CUDA cores, or "mma.sync" or "wgmma" on tensor cores."""
    dtype: str
    """The type of the operands. For bytes it is "i8", and `unsigned` says how to read each."""
    m: int
    n: int
    threads: int
    stages: int
    """The depth of the shared-memory pipeline."""
    transposed: tuple[bool, bool, bool] = (False, False, False)
    """Whether A is M-major, B is N-major, and the output is M-major."""
    downcasts: bool = False
    """Whether the epilogue stages the accumulators in the operands' 16-bit type."""
    whole_rows: bool = False
    """Whether the warps of `mma.sync` divide only M among them, as those of `wgmma` do."""
    through_l1: bool = False
    """Whether the operands are cached in L1. That pays for a convolution with a short K."""
    unsigned: tuple[bool, bool] = (False, False)
    """Whether A, and B, is uint8."""

    @property
    def itemsize(self) -> int:
        """The bytes of an operand's element."""
        return int(self.dtype.lstrip("bfiu")) // 8

    @property
    def operand_types(self) -> list[str]:
        """The types of A and B."""
        return ["u8" if flag else self.dtype for flag in self.unsigned]

    @property
    def acc_type(self) -> str:
        """The type of the accumulators."""
        return {1: "i32", 2: "f32"}.get(self.itemsize, self.dtype)

    @property
    def staged_type(self) -> str:
        """The type in which the epilogue stages them in shared memory."""
        return self.dtype if self.downcasts else self.acc_type

    @property
    def k(self) -> int:
        """The elements along K in one step."""
        return SMEM_LINE // self.itemsize

    @property
    def stage_bytes(self) -> int:
        """The size of a stage: one step's tiles of A and B."""
        return (self.m + self.n) * SMEM_LINE

    @property
    def shared_bytes(self) -> int:
        """All shared memory. The epilogue reuses the stages for the output tile."""
        lines, length = (self.n, self.m) if self.transposed[2] else (self.m, self.n)
        result = lines * (length + PADDING) * (2 if self.downcasts else max(self.itemsize, 4))
        return max(self.stages * self.stage_bytes, result)

    @property
    def step_cycles(self) -> float:
        """The cycles that a step's MMAs take at peak rate."""
        return self.m * self.n * SMEM_LINE / _RATES[self.atom]

    @property
    def in_flight(self) -> int:
        """The `wgmma` groups that may still be running when the next step begins."""
        return int(self.atom == "wgmma" and self.stages > 3)

    @property
    def lookahead(self) -> int:
        """How many steps ahead of their use the operands are loaded."""
        return self.stages - 1 - self.in_flight

    @property
    def accumulators(self) -> int:
        """The accumulator registers per thread."""
        return self.m * self.n // self.threads * max(self.itemsize, 4) // 4

    def occupancy(self, target: Target) -> int:
        """The blocks that should fit on an SM, which limits a thread's registers."""
        acc = self.accumulators
        spare = {"fma": acc + 64, "mma.sync": acc, "wgmma": 32}[self.atom]
        registers = self.threads * max(acc + spare, 128)
        return target.occupancy(self.stages * self.stage_bytes, registers)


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
"""The candidate (m, n, threads, stages) for each atom."""
_RATES = {"fma": 128 * 4, "mma.sync": 1280 * 2, "wgmma": 2048 * 2}
"""FMAs per cycle and SM, times the bytes of an element."""


def mma_type(precision: Precision, *operands: Expr) -> DType | None:
    """The 16-bit type that `precision` asks for, or else that all `operands` have, or None."""
    [dtype, *others] = {build.unwidened(operand).dtype for operand in operands}
    return storage_type(precision) or (dtype if is_half(dtype) and not others else None)


def operand_type(operand: Expr, dtype: DType) -> DType:
    """The type of `operand` in an MMA of `dtype`. Bytes keep their own signedness."""
    return (dtype == INT8 and byte_type(value_range(operand))) or dtype


def select_atom(kernel: Kernel, gemm: Contraction, target: Target) -> tuple[str, DType]:
    """Returns the MMA atom for `gemm`, and the type of its operands: int8 for any bytes."""
    dtype, fastest = gemm.reduction.dtype, "wgmma" if target.has_wgmma else "mma.sync"
    if not target.has_tensor_cores or dtype not in (FLOAT32, INT32):
        return "fma", dtype
    if dtype == INT32:
        is_bytes = all(byte_type(value_range(x)) for x in (gemm.a, gemm.b))
        return (fastest, INT8) if is_bytes else ("fma", dtype)
    if low := mma_type(kernel.precision, gemm.a, gemm.b):
        return fastest, low
    return "mma.sync" if kernel.precision == "tf32" else "fma", dtype


class Problem(NamedTuple):
    """The problem size of a batched GEMM."""

    batch: int
    m: int
    n: int
    k: int
    costly_ops: int
    """The transcendental functions and full-tile loads in the epilogue."""

    @classmethod
    def of(cls, kernel: Kernel, gemm: Contraction, symbol: int = SIZE_HINT) -> Problem:
        """The size of `gemm`, with each symbolic dimension taken as `symbol`."""
        batch = (axis for axis in kernel.axes if axis not in (*gemm.m, *gemm.n))
        after = walk(kernel.roots, lambda part: () if part is gemm.reduction else part.args)
        costly_ops = sum(is_costly(x) or (isinstance(x, Load) and len(x.free) > 1) for x in after)
        nests = batch, gemm.m, gemm.n, gemm.k
        lengths = (estimate(*(var.extent for var in nest), symbol=symbol) for nest in nests)
        return cls._make([*lengths, costly_ops])

    @property
    def is_skinny_gemm(self) -> bool:
        """Whether it is a batch of GEMMs that would each fill only a sliver of a tile."""
        return self.n <= _SKINNY_N and self.k <= _SKINNY_K and self.batch >= _SKINNY_BATCH

    @property
    def epilogue(self) -> float:
        """The epilogue's cycles per output element."""
        return 0.15 + 0.12 * self.costly_ops

    def steps(self, tiling: TileConfig) -> int:
        """The mainloop's trip count."""
        return -(-self.k // tiling.k)

    def tiles(self, tiling: TileConfig) -> int:
        """The number of output tiles."""
        return self.batch * -(-self.m // tiling.m) * -(-self.n // tiling.n)

    def cycles(self, tiling: TileConfig, target: Target) -> float:
        """Estimates the run time. The constants are fitted to an H100."""
        steps = self.steps(tiling)
        step = max(tiling.step_cycles, tiling.stage_bytes / _L2_BANDWIDTH)
        if tiling.atom == "fma":  # a small tile reads shared memory more often
            step *= 1 + 24 / tiling.m + 24 / tiling.n
        step += _STEP_ISSUE
        work = steps * step + tiling.m * tiling.n * self.epilogue
        alone = work + _START + steps * max(_LATENCY / tiling.lookahead - step, _STEP_STALL)
        each = -(-self.tiles(tiling) // target.sm_count)
        return max(each * work, math.ceil(each / tiling.occupancy(target)) * alone)


def is_plain(gemm: Contraction) -> bool:
    """Whether it has a single K axis and no masked loads, unlike an implicit GEMM."""
    return len(gemm.k) == 1 and all(x.mask is TRUE for x in loads(gemm.reduction))


def options(
    kernel: Kernel, gemm: Contraction, target: Target, transposed: Sequence[bool] = ()
) -> Iterator[TileConfig]:
    """Yields the configurations that `target` can run; none if `gemm` does not suit tiles.

    The tile of a `transposed` operand must fill whole lines of shared memory.
    """
    atom, dtype = select_atom(kernel, gemm, target)
    problem = Problem.of(kernel, gemm)
    is_tiny = math.prod(min(length, 32) for length in problem[1:4]) * SPARSEST < 32**3
    if gemm.reduction.dtype.itemsize < 4 or is_tiny or problem.is_skinny_gemm:
        return
    is_known = all(isinstance(var.extent, Const) for var in gemm.k)
    for shape in OPTIONS.gemm_tiles.get(atom, SHAPES[atom]):
        tiling = TileConfig(atom, short_name(dtype), *shape)
        useful = max(problem.steps(tiling) + 1, 2) if is_known else tiling.stages
        stages = min(tiling.stages, useful, target.shared_bytes // tiling.stage_bytes)
        through_l1 = len(gemm.k) > 1 and problem.k < _SHORT_K
        tiling = tiling._replace(stages=stages, through_l1=through_l1)
        whole_lines = all(n % tiling.k == 0 for n, t in zip(shape, transposed, strict=False) if t)
        if whole_lines and _fits(tiling, target, is_plain(gemm)):
            yield tiling


def _fits(tiling: TileConfig, target: Target, plain: bool) -> bool:
    """Whether shared memory and registers suffice. An implicit GEMM needs more registers."""
    either_way = (tiling._replace(transposed=(False, False, flag)) for flag in (False, True))
    if tiling.stages < 2 or max(x.shared_bytes for x in either_way) > target.shared_bytes:
        return False
    registers = min(REGISTERS // (tiling.threads * tiling.occupancy(target)), 255)
    spills = tiling.accumulators + (32 if plain else 64) > registers
    return not spills and (tiling.itemsize < 8 or tiling.accumulators <= 32)
