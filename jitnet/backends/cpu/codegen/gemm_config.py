"""The shape of a contraction's register tile, from a small cost model."""

from __future__ import annotations

from dataclasses import dataclass

from jitnet.backends.cpu.codegen import int_dot, vectorize
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.expr import Const, Expr, Var, loads
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import polynomials
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.shape_env import estimate

CHUNKS = 1024, 8192  # a tile leaves no registers for a second sum, so it seldom takes one

_MOST_ROWS = 8  # each takes a general register for its pointer
_IN_FLIGHT = 8  # multiply-adds: two units, with a latency of four


@dataclass(frozen=True)
class Tiling:
    """Which axis runs across the lanes, and the shape of the tile."""

    product: Contraction
    column: Var
    rows: int
    width: int
    cost: float


def choose(kernel: Kernel, whole: Contraction, target: Target) -> Tiling | None:
    """The cheapest tiling; None if no axis suits lanes."""
    return min(_options(kernel, whole, target), key=lambda tiling: tiling.cost, default=None)


def waste(length: Expr, step: int) -> float:
    """How much longer `length` gets when it is rounded up to whole steps."""
    if not isinstance(length, Const):
        return 1 + step / 256
    return float(-(-length.value // step) * step / length.value)


def _options(kernel: Kernel, whole: Contraction, target: Target) -> list[Tiling]:
    """Every choice, with its cycles for each vector multiply-add, roughly."""
    register, found = target.lanes(whole.reduction.dtype.itemsize), []
    depth = estimate(*(var.extent for var in whole.k))
    for product_ in (
        (whole,) if whole.is_prepacked or int_dot.suit(whole) else (whole, whole.swapped())
    ):
        height = product(axis.extent for axis in product_.m)
        for column in product_.n:
            steps = [polynomials.stride(store.index[0], column) for store in kernel.stores]
            if not all(step is not None and step.is_size for step in steps):
                continue
            storing = (
                sum(vectorize.access_cost(s.index[0], column) for s in kernel.stores) * register
            )
            packing = sum(vectorize.access_cost(x.index[0], column) for x in loads(product_.b))
            extra = storing / depth + (not whole.is_prepacked) * packing * register / estimate(
                height
            )
            # The width follows from the columns alone, so that all plans share the packed weights.
            vectors = vectors_for(column.extent, register, target)
            extra += _jumps(product_)
            for rows in _heights(height, vectors, target):
                spare = waste(height, rows) * waste(column.extent, vectors * register)
                cost = (_rate(rows, vectors) + extra) * spare
                found.append(Tiling(product_, column, rows, vectors * register, cost))
    return found


def vectors_for(columns: Expr, register: int, target: Target) -> int:
    """The registers in a row of the tile. LLVM splits a vector well only into a power of two."""
    return min(
        (1, 2, 4), key=lambda v: _rate(_tallest(v, target), v) * waste(columns, v * register)
    )


def rows_for(height: Expr, vectors: int, target: Target) -> int:
    """The rows of the tile that covers `height` soonest."""
    heights = _heights(height, vectors, target)
    return min(heights, key=lambda rows: _rate(rows, vectors) * waste(height, rows))


def strands_for(tiling: Tiling, target: Target) -> int:
    """How many sums each element takes, so that a small tile does not wait for its own results."""
    sums = tiling.rows * tiling.width // target.lanes(tiling.product.reduction.dtype.itemsize)
    return min(1 << max(_IN_FLIGHT // sums, 1).bit_length() - 1, 4)


def _heights(height: Expr, vectors: int, target: Target) -> range:
    most = height.value if isinstance(height, Const) else _MOST_ROWS
    return range(min(_tallest(vectors, target), most), 0, -1)


def _jumps(product: Contraction) -> float:
    """The cost of a left operand that no summed axis runs along: a cache line for each step."""
    costs = (
        min(vectorize.access_cost(x.index[0], k) for k in product.k if k in x.free)
        for x in loads(product.a)
        if not x.free.isdisjoint(product.k)
    )
    return 0.15 * any(cost > 1 for cost in costs)


def _tallest(vectors: int, target: Target) -> int:
    """The rows whose sums fit in registers, beside a row of the panel and one broadcast."""
    return min((target.registers - vectors - 1) // vectors, _MOST_ROWS)


def _rate(rows: int, vectors: int) -> float:
    """Cycles for each multiply-add of a tile: bound by the units, their latency, or the loads."""
    count = rows * vectors
    return (max(count / 2, 4.4, (rows + vectors) / 1.8) + 0.04 * rows + 0.12 * vectors) / count
