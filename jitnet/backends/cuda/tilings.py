"""The shape of a contraction's tile, and the unit that multiplies it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitnet.backends.cuda import widths
from jitnet.backends.cuda.targets import PROCESSORS, Target
from jitnet.compiler import build
from jitnet.compiler.attention import Attention
from jitnet.compiler.contraction import Contraction
from jitnet.compiler.dtypes import FLOAT32, DType, is_half, short_name
from jitnet.compiler.ir import Const, Expr, Load, walk
from jitnet.compiler.loops import points
from jitnet.compiler.nodes import Precision
from jitnet.compiler.precision import half_of
from jitnet.compiler.program import Kernel
from jitnet.compiler.simplification import is_costly

LINE = 128
"""The bytes along the depth that one step takes of each row and each column."""
PADDING = 8
"""Elements behind each line of the finished tile, which keep lines out of each other's banks."""

_SHARED = 226 << 10  # bytes on a multiprocessor
_FETCHED = 48  # bytes a cycle that each multiprocessor gets from the second-level cache
_LATENCY = 700  # cycles for which a block waits for memory, with nothing of its own to do
_PAUSE = 125  # cycles between two steps
_SPARSEST = 64  # a tile that is emptier than one part in this loses to plain loops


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
    def running(self) -> int:
        """The steps that the tensor cores may still be at when the next begins."""
        return int(self.engine == "warpgroups" and self.stages > 3)

    @property
    def ahead(self) -> int:
        """How many steps ahead of their use the factors are fetched."""
        return self.stages - 1 - self.running

    @property
    def resident(self) -> int:
        """The blocks that should fit on a multiprocessor, which limits a thread's registers."""
        sums = self.rows * self.columns // self.threads * max(self.itemsize, 4) // 4
        registers = (
            sums + 32 if self.engine == "warpgroups" else 2 * sums + 64 * (self.engine == "threads")
        )
        fitting = max(1, _SHARED // (self.stages * self.stage_bytes))
        return max(1, min(fitting, 65536 // (self.threads * max(registers, 128))))


# Rows, columns, threads and stages.
SHAPES = {
    "threads": [(128, 128, 256, 3), (128, 64, 256, 3), (64, 64, 256, 3), (32, 64, 256, 4)],
    "warps": [(128, 256, 256, 3), (128, 128, 256, 3), (128, 64, 256, 4), (64, 64, 128, 4)],
    "warpgroups": [
        (128, 256, 256, 4),
        (128, 192, 256, 4),
        (128, 128, 256, 3),
        (128, 64, 256, 4),
        (64, 128, 128, 4),
    ],
}
SHAPES["threads"] += [(64, 32, 256, 4), (32, 32, 256, 4)]
SHAPES["warps"] += [(64, 32, 128, 5), (32, 64, 128, 5), (32, 32, 128, 6)]
SHAPES["warpgroups"] += [(64, 64, 128, 6), (64, 32, 128, 8)]
_RATES = {"threads": 128 * 4, "warps": 1280 * 2, "warpgroups": 2048 * 2}
"""Multiply-adds a cycle on one multiprocessor, times the bytes of an element."""


def _half(precision: Precision, *factors: Expr) -> DType | None:
    """The half that `precision` asks for, or else that all `factors` are."""
    [dtype, *others] = {build.unwidened(factor).dtype for factor in factors}
    return half_of(precision) or (dtype if is_half(dtype) and not others else None)


def factor_type(kernel: Kernel, product: Contraction, target: Target) -> tuple[str, DType]:
    """The engine for `product`, and the type in which it takes the factors."""
    dtype = product.total.dtype
    if not target.has_tensor_cores or dtype != FLOAT32:
        return "threads", dtype
    if half := _half(kernel.precision, product.left, product.right):
        return "warpgroups" if target.has_warpgroups else "warps", half
    return "warps" if kernel.precision == "tf32" else "threads", dtype


class Problem(NamedTuple):
    """The typical lengths of a contraction."""

    batch: int
    rows: int
    columns: int
    depth: int
    epilogue: float
    """The cycles for each element of a tile, once it is summed."""

    @classmethod
    def of(cls, kernel: Kernel, product: Contraction) -> Problem:
        """The lengths of `product`."""
        batch = (axis for axis in kernel.axes if axis not in (*product.rows, *product.columns))
        after = walk(kernel.roots, lambda part: () if part is product.total else part.args)
        heavy = sum(is_costly(x) or (isinstance(x, Load) and len(x.free) > 1) for x in after)
        lengths = map(points, (batch, product.rows, product.columns, product.depth))
        return cls._make([*lengths, 0.15 + 0.12 * heavy])

    def tiles(self, tiling: Tiling) -> int:
        """How many blocks it takes."""
        return self.batch * -(-self.rows // tiling.rows) * -(-self.columns // tiling.columns)

    def cycles(self, tiling: Tiling) -> float:
        """Roughly, how long it takes. The constants are fitted to an H200's times."""
        area, steps = tiling.rows * tiling.columns, -(-self.depth // tiling.depth)
        step = max(area * LINE / _RATES[tiling.engine], tiling.stage_bytes / _FETCHED)
        if tiling.engine == "threads":  # a small tile reads shared memory more often
            step *= 1 + 24 / tiling.rows + 24 / tiling.columns
        work = steps * step + area * self.epilogue
        alone = work + _LATENCY + steps * max(_LATENCY / tiling.ahead - step, _PAUSE)
        each = -(-self.tiles(tiling) // PROCESSORS)
        return max(each * work, math.ceil(each / tiling.resident) * alone)


def options(
    kernel: Kernel, product: Contraction, target: Target, turned: Sequence[bool] = ()
) -> Iterator[Tiling]:
    """The tilings that `target` can run; none for a type or a shape that does not suit tiles.

    A factor that is `turned` must fill whole lines.
    """
    engine, dtype = factor_type(kernel, product, target)
    problem = Problem.of(kernel, product)
    if product.total.dtype.itemsize < 4 or problem.rows * problem.columns * _SPARSEST < 32 * 32:
        return
    for shape in SHAPES[engine]:
        tiling = Tiling(engine, short_name(dtype), *shape)
        stages = min(tiling.stages, target.shared_bytes // tiling.stage_bytes)
        if all(isinstance(var.extent, Const) for var in product.depth):
            stages = min(stages, max(-(-problem.depth // tiling.depth) + 1, 2))
        tiling = tiling._replace(stages=stages)
        largest = max(tiling._replace(turned=(False, False, x)).shared_bytes for x in (False, True))
        fits_registers = tiling.itemsize < 8 or tiling.rows * tiling.columns <= 64 * 64
        sizes = zip(shape, turned, strict=False)
        if any(is_turned and size % tiling.depth for size, is_turned in sizes):
            continue
        if stages > 1 and largest <= target.shared_bytes and fits_registers:
            yield tiling


class Blocking(NamedTuple):
    """What a block of attention computes at once, on warpgroups."""

    dtype: str
    rows: int
    keys: int
    """In one step."""
    features: int
    """Of a query, rounded up to 16."""
    columns: int
    """Of a value, rounded up to a tile's."""
    stages: int
    holds_queries: bool
    """Whether they stay in registers, which spares each step half its reads of shared memory."""

    @property
    def tiling(self) -> Tiling:
        """The tile of the result."""
        return Tiling("warpgroups", self.dtype, self.rows, self.columns, 2 * self.rows, self.stages)

    @property
    def query_bytes(self) -> int:
        """The shared memory for the queries, which lie first."""
        return -(-self.features // 64) * self.rows * LINE

    @property
    def key_bytes(self) -> int:
        """That for a step's keys."""
        return -(-self.features // 64) * self.keys * LINE

    @property
    def stage_bytes(self) -> int:
        """That for a step's keys and values."""
        return self.key_bytes + -(-self.columns // 64) * self.keys * LINE

    @property
    def shared_bytes(self) -> int:
        """All of it, which then holds the finished tile."""
        result = self.rows * (self.columns + PADDING) * 4
        return max(self.query_bytes + self.stages * self.stage_bytes, result)

    @property
    def resident(self) -> int:
        """The blocks that should fit on a multiprocessor."""
        held = self.columns // 2 + self.keys * 3 // 4 + self.features // 4 * self.holds_queries
        return max(1, min(_SHARED // self.shared_bytes, 65536 // (2 * self.rows * (held + 48))))


_WIDEST_HEAD = 256


def attention_type(whole: Attention, precision: Precision, target: Target) -> DType | None:
    """The half in which blocks take the factors of `whole`; None if it cannot run in blocks."""
    lengths = [widths.vectors(loops) for loops in (whole.scoring.depth, whole.mixing.columns)]
    if not target.has_warpgroups or not all(
        isinstance(n, Const) and n.value <= _WIDEST_HEAD for n in lengths
    ):
        return None
    if points(whole.mixing.rows) * points(whole.mixing.depth) * _SPARSEST < 64 * 64:
        return None
    return _half(precision, whole.scoring.left, whole.scoring.right, whole.mixing.right)


def blocking(whole: Attention, dtype: DType) -> Blocking:
    """The blocks for `whole`."""
    features, columns = points(whole.scoring.depth), points(whole.mixing.columns)
    features, columns = (
        -(-features // 16) * 16,
        next(n for n in (32, 64, 128, 192, 256) if n >= columns),
    )
    # A multiprocessor holds several small blocks, and one's products hide another's exponentials.
    is_long = points(whole.mixing.depth) > 256 and max(features, columns) <= 64
    stages = 2 if is_long or max(features, columns) > 128 else 3
    return Blocking(
        short_name(dtype),
        64,
        64,
        features,
        columns,
        stages,
        features > 64 and max(features, columns) <= 128,
    )
