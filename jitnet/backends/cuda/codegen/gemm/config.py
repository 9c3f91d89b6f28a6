"""The shape of a contraction's tile, and the unit that multiplies it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitnet.backends.cuda.targets import PROCESSORS, Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import FLOAT32, DType, is_half, short_name
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, loads, walk
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.passes.canonicalize import is_costly
from jitnet.compiler.passes.mixed_precision import storage_type
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.shape_env import SIZE_HINT, estimate

LINE = 128
"""The bytes along the depth that one step takes of each row and each column."""
PADDING = 8
"""Elements behind each line of the finished tile, which keep lines out of each other's banks."""

SHARED, REGISTERS = 226 << 10, 1 << 16
"""The bytes and the registers that the blocks on a multiprocessor share."""
SPARSEST = 64
"""A tile that is emptier than one part in this loses to plain loops."""

_NARROW, _SHALLOW, _MANY = 4, 128, 8  # columns, depth and items
_FETCHED = 60  # bytes a cycle that each multiprocessor gets from the second-level cache
_LATENCY = 1700  # cycles from a fetch to its use, while all multiprocessors are fetching
_START = 580  # cycles for which a new block has nothing of its own to do
_FEEDING, _PAUSE = 90, 105  # cycles that a step takes from all blocks, and from its own alone


class Tiling(NamedTuple):
    """What a block computes at once. The generated source starts with it."""

    engine: str
    """Who multiplies: "threads" by plain arithmetic, "warps" or "warpgroups" on tensor cores."""
    dtype: str
    rows: int
    columns: int
    threads: int
    stages: int
    """Steps that fit into shared memory together."""
    turned: tuple[bool, bool, bool] = (False, False, False)
    """Whether memory runs along the rows of left, the columns of right, the rows of the result."""
    rounds: bool = False
    """Whether the finished tile is rounded to the factors' half on its way to shared memory."""

    @property
    def itemsize(self) -> int:
        """The bytes of a factor's element."""
        return int(self.dtype[-2:]) // 8

    @property
    def depth(self) -> int:
        """The elements that one step takes along the depth."""
        return LINE // self.itemsize

    @property
    def stage_bytes(self) -> int:
        """The shared memory for one step of both factors."""
        return (self.rows + self.columns) * LINE

    @property
    def shared_bytes(self) -> int:
        """The stages, whose memory then holds the finished tile."""
        lines, length = (self.columns, self.rows) if self.turned[2] else (self.rows, self.columns)
        result = lines * (length + PADDING) * (2 if self.rounds else max(self.itemsize, 4))
        return max(self.stages * self.stage_bytes, result)

    @property
    def step_cycles(self) -> float:
        """How long the arithmetic of a step takes at its full rate."""
        return self.rows * self.columns * LINE / _RATES[self.engine]

    @property
    def running(self) -> int:
        """The steps that the tensor cores may still be at when the next begins."""
        return int(self.engine == "warpgroups" and self.stages > 3)

    @property
    def ahead(self) -> int:
        """How many steps ahead of their use the factors are fetched."""
        return self.stages - 1 - self.running

    @property
    def sums(self) -> int:
        """The registers in which a thread holds its part of the tile."""
        return self.rows * self.columns // self.threads * max(self.itemsize, 4) // 4

    @property
    def resident(self) -> int:
        """The blocks that should fit on a multiprocessor, which limits a thread's registers."""
        spare = {"threads": self.sums + 64, "warps": self.sums, "warpgroups": 32}[self.engine]
        registers = self.threads * max(self.sums + spare, 128)
        return max(1, min(SHARED // (self.stages * self.stage_bytes), REGISTERS // registers))


SHAPES = {
    "threads": [
        (128, 128, 256, 3), (128, 64, 256, 3), (64, 64, 256, 3),
        (64, 32, 256, 4), (32, 64, 256, 4), (32, 32, 256, 4),
    ],
    "warps": [
        (128, 256, 256, 3), (128, 128, 256, 3), (128, 64, 256, 4), (64, 64, 128, 4),
        (64, 32, 128, 5), (32, 64, 128, 5), (32, 32, 128, 6),
    ],
    "warpgroups": [
        (128, 256, 256, 4), (128, 192, 256, 4), (128, 128, 256, 3), (128, 64, 256, 4),
        (64, 128, 128, 4), (64, 64, 128, 6), (64, 32, 128, 8),
    ],
}  # fmt: skip
"""For each engine, the rows, columns, threads and stages to choose from."""
_RATES = {"threads": 128 * 4, "warps": 1280 * 2, "warpgroups": 2048 * 2}
"""Multiply-adds a cycle on one multiprocessor, times the bytes of an element."""


def common_half(precision: Precision, *factors: Expr) -> DType | None:
    """The half that `precision` asks for, or else that all `factors` are."""
    [dtype, *others] = {build.unwidened(factor).dtype for factor in factors}
    return storage_type(precision) or (dtype if is_half(dtype) and not others else None)


def factor_type(kernel: Kernel, product: Contraction, target: Target) -> tuple[str, DType]:
    """The engine for `product`, and the type in which it takes the factors."""
    dtype = product.reduction.dtype
    if not target.has_tensor_cores or dtype != FLOAT32:
        return "threads", dtype
    if half := common_half(kernel.precision, product.a, product.b):
        return "warpgroups" if target.has_warpgroups else "warps", half
    return "warps" if kernel.precision == "tf32" else "threads", dtype


class Problem(NamedTuple):
    """The typical lengths of a contraction."""

    batch: int
    rows: int
    columns: int
    depth: int
    heavy: int
    """The costly functions and the reads of whole tiles that follow the sum."""

    @classmethod
    def of(cls, kernel: Kernel, product: Contraction, symbol: int = SIZE_HINT) -> Problem:
        """The lengths of `product`, with each symbol counting as `symbol`."""
        batch = (axis for axis in kernel.axes if axis not in (*product.m, *product.n))
        after = walk(kernel.roots, lambda part: () if part is product.reduction else part.args)
        heavy = sum(is_costly(x) or (isinstance(x, Load) and len(x.free) > 1) for x in after)
        nests = batch, product.m, product.n, product.k
        lengths = (estimate(*(var.extent for var in nest), symbol=symbol) for nest in nests)
        return cls._make([*lengths, heavy])

    @property
    def is_skinny_gemm(self) -> bool:
        """Whether it is many shallow products, which would each fill a sliver of their tiles."""
        return self.columns <= _NARROW and self.depth <= _SHALLOW and self.batch >= _MANY

    @property
    def epilogue(self) -> float:
        """The cycles for each element of a tile, once it is summed."""
        return 0.15 + 0.12 * self.heavy

    def steps(self, tiling: Tiling) -> int:
        """How many each tile takes."""
        return -(-self.depth // tiling.depth)

    def tiles(self, tiling: Tiling) -> int:
        """How many it has."""
        return self.batch * -(-self.rows // tiling.rows) * -(-self.columns // tiling.columns)

    def cycles(self, tiling: Tiling) -> float:
        """Roughly, how long it takes. The constants are fitted to an H100's times."""
        steps, step = self.steps(tiling), max(tiling.step_cycles, tiling.stage_bytes / _FETCHED)
        if tiling.engine == "threads":  # a small tile reads shared memory more often
            step *= 1 + 24 / tiling.rows + 24 / tiling.columns
        step += _FEEDING
        work = steps * step + tiling.rows * tiling.columns * self.epilogue
        alone = work + _START + steps * max(_LATENCY / tiling.ahead - step, _PAUSE)
        each = -(-self.tiles(tiling) // PROCESSORS)
        return max(each * work, math.ceil(each / tiling.resident) * alone)


def is_plain(product: Contraction) -> bool:
    """Whether it has one summed axis and no masks."""
    return len(product.k) == 1 and all(x.mask is TRUE for x in loads(product.reduction))


def options(
    kernel: Kernel, product: Contraction, target: Target, turned: Sequence[bool] = ()
) -> Iterator[Tiling]:
    """The tilings that `target` can run; none for a type or a shape that does not suit tiles.

    A factor that is `turned` must fill whole lines.
    """
    engine, dtype = factor_type(kernel, product, target)
    problem = Problem.of(kernel, product)
    if product.reduction.dtype.itemsize < 4 or problem.rows * problem.columns * SPARSEST < 32 * 32:
        return
    if problem.is_skinny_gemm:
        return
    is_known = all(isinstance(var.extent, Const) for var in product.k)
    for shape in SHAPES[engine]:
        tiling = Tiling(engine, short_name(dtype), *shape)
        useful = max(problem.steps(tiling) + 1, 2) if is_known else tiling.stages
        stages = min(tiling.stages, useful, target.shared_bytes // tiling.stage_bytes)
        tiling = tiling._replace(stages=stages)
        whole_lines = all(n % tiling.depth == 0 for n, t in zip(shape, turned, strict=False) if t)
        if whole_lines and _fits(tiling, target, is_plain(product)):
            yield tiling


def _fits(tiling: Tiling, target: Target, plain: bool) -> bool:
    """Whether there are the memory and the registers. Factors that are not plain take more."""
    either_way = (tiling._replace(turned=(False, False, turned)) for turned in (False, True))
    if tiling.stages < 2 or max(x.shared_bytes for x in either_way) > target.shared_bytes:
        return False
    registers = min(REGISTERS // (tiling.threads * tiling.resident), 255)
    is_crowded = tiling.sums + (32 if plain else 64) > registers
    return not is_crowded and (tiling.itemsize < 8 or tiling.sums <= 32)
