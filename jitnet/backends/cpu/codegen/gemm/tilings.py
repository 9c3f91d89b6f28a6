"""Chooses the GEMM's register tile, from a small cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.gemm import dots
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import stride_hint, trip_count
from jitnet.compiler.ir.expr import ONE, Const, Expr, Load, Var, loads
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import polynomials
from jitnet.compiler.symbolic.build import unwidened
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.shape_env import estimate

CHUNKS = 1024, 8192  # long, since a tile leaves no registers for partial sums

_MAX_ROWS = 8  # each takes a general register for its pointer
_NARROW_VECTORS = 2  # to leave registers for a block's float sums, or for smmla's operands
_SMMLA_COST = 0.75  # its vector instructions with their shuffles, over those of sdot
_MIN_RUN = 256  # rows that repay packing B again
_IN_FLIGHT = 8  # FMAs: two units, with a latency of four


@dataclass(frozen=True)
class GemmConfig:
    """The N axis to vectorize, and a tile of `rows` x `width` accumulators."""

    gemm: Contraction
    column: Var
    rows: int
    width: int
    cost: float


def choose(kernel: Kernel, gemm: Contraction, target: Target) -> GemmConfig | None:
    """The cheapest configuration, or None if no axis can be vectorized."""
    best = min(_options(kernel, gemm, target), key=lambda config: config.cost, default=None)
    return best and replace(best, gemm=_for_transposed_stores(kernel, best))


def _for_transposed_stores(kernel: Kernel, config: GemmConfig) -> Contraction:
    """For a channels-first result, leaves the batch out of M, to make a tile's rows adjacent."""
    gemm, offset = config.gemm, kernel.stores[0].index[0]
    if polynomials.stride(offset, config.column) is ONE:
        return gemm
    run: list[Var] = []
    for axis in reversed(gemm.m):
        if polynomials.stride(offset, axis) is not product(x.extent for x in run):
            break
        run.insert(0, axis)
    return replace(gemm, m=tuple(run)) if trip_count(run) >= _MIN_RUN else gemm


def waste(length: Expr, step: int) -> float:
    """The ratio by which `length` grows when rounded up to a multiple of `step`."""
    if not isinstance(length, Const):
        return 1 + step / 256
    return float(-(-length.value // step) * step / length.value)


def _options(kernel: Kernel, given: Contraction, target: Target) -> Iterator[GemmConfig]:
    """Every candidate, with its estimated cycles per vector FMA."""
    register = target.lanes(given.reduction.dtype.itemsize)
    k = estimate(*(var.extent for var in (*given.blocks, *given.k)))
    is_computed = isinstance(unwidened(given.a), Load) and not isinstance(unwidened(given.b), Load)
    can_swap = not (given.is_prepacked or dots.applies(given, target) or is_computed)
    pairs_rows = target.has("i8mm") and dots.applies(given, target)
    for gemm in (given, given.swapped()) if can_swap else (given,):
        height = product(axis.extent for axis in gemm.m)
        for column in gemm.n:
            strides = [polynomials.stride(store.index[0], column) for store in kernel.stores]
            if not all(stride is not None and stride.is_size for stride in strides):
                continue
            storing = sum(vectorize.access_cost(s.index[0], column) for s in kernel.stores)
            packing = sum(vectorize.access_cost(x.index[0], column) for x in loads(gemm.b))
            extra = storing * register / k
            extra += (not given.is_prepacked) * packing * register / estimate(height)
            extra += _jumps(gemm)
            # The width depends only on N, so that all plans share the packed weights.
            vectors = vectors_for(column.extent, register, target)
            vectors = min(vectors, _NARROW_VECTORS) if gemm.blocks or pairs_rows else vectors
            for rows in _heights(height, vectors, target):
                if gemm.blocks and rows > _tallest_for_blocks(vectors, target):
                    continue
                spare = waste(height, rows) * waste(column.extent, vectors * register)
                cost = (_rate(rows, vectors) + extra) * spare
                cost *= _SMMLA_COST if pairs_rows and rows % 2 == 0 else 1
                yield GemmConfig(gemm, column, rows, vectors * register, cost)


def vectors_for(columns: Expr, register: int, target: Target) -> int:
    """The registers per row of the tile: a power of two, since LLVM splits only those well."""
    costs = {v: _rate(_tallest(v, target), v) * waste(columns, v * register) for v in (1, 2, 4)}
    return min(costs, key=costs.__getitem__)


def rows_for(height: Expr, vectors: int, target: Target) -> int:
    """The number of tile rows that covers `height` in the fewest cycles."""
    heights = _heights(height, vectors, target)
    return min(heights, key=lambda rows: _rate(rows, vectors) * waste(height, rows))


def accumulators_for(config: GemmConfig, target: Target) -> int:
    """The accumulators per output (1, 2 or 4) that keep 8 FMAs in flight, to hide their latency."""
    count = config.rows * config.width // target.lanes(config.gemm.reduction.dtype.itemsize)
    return min(floor_power_of_two(_IN_FLIGHT // count), 4)


def _heights(height: Expr, vectors: int, target: Target) -> range:
    most = height.value if isinstance(height, Const) else _MAX_ROWS
    return range(min(_tallest(vectors, target), most), 0, -1)


def _jumps(gemm: Contraction) -> float:
    """The penalty for an A with no contiguous K axis, which touches a cache line per step.

    With a long stride those lines also conflict in the cache, and are not prefetched.
    """
    strides = (
        min(stride_hint(x.index[0], k) for k in gemm.k if k in x.free) * x.dtype.itemsize
        for x in loads(gemm.a)
        if all(vectorize.access_cost(x.index[0], k) > 1 for k in gemm.k if k in x.free)
        if not x.free.isdisjoint(gemm.k)
    )
    longest = max(strides, default=0)
    return 0.5 if OPTIONS.prefetch_stride <= longest < math.inf else 0.15 * bool(longest)


def _tallest(vectors: int, target: Target) -> int:
    """The most rows whose accumulators fit in registers, beside a row of B and a broadcast of A."""
    return min((target.registers - vectors - 1) // vectors, _MAX_ROWS)


def _tallest_for_blocks(vectors: int, target: Target) -> int:
    """The same with two sets of accumulators. A block uses the floats once, so some may spill."""
    return max((target.registers - 3 * vectors - 2) // (2 * vectors), 3)


def _rate(rows: int, vectors: int) -> float:
    """A tile's cycles per FMA, bound by FMA throughput, FMA latency, or loads."""
    count = rows * vectors
    return (max(count / 2, 4.4, (rows + vectors) / 1.8) + 0.04 * rows + 0.12 * vectors) / count
