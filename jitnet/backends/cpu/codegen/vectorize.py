"""Chooses the loop to vectorize, and its number of lanes, from a small cost model."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.loops import bound_by, is_costly, scalar_cost, subexpressions
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    Apply,
    Const,
    Expr,
    Load,
    Poly,
    Var,
    const,
    variables,
    walk,
)
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.intervals import nonnegative
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import ShapeEnv, estimate

SQUARE = 4
"""The side of a block that is transposed in registers."""

PERMUTED = 0.75
"""The cost of an access that `is_upsampling`."""

_LANES = 16


def access_cost(offset: Expr, var: Var) -> float:
    """The cost per lane of a load or store vectorized over `var`. A scalar access costs 1."""
    if var not in offset.free:
        return 0.125
    step = polynomials.stride(offset, var)
    if step is not None:
        return 0.125 if step is ONE else 1.25
    is_periodic = index.is_multiple(var.extent, _LANES) and lane_shuffle(offset, var, _LANES)
    if is_periodic or is_mostly_contiguous(offset, var):
        return 0.25 if is_periodic else 0.5
    return PERMUTED if is_upsampling(offset, var) else 2.5


@functools.lru_cache(maxsize=256)
def _shuffle(offset: Expr, var: Var, width: int) -> tuple[int, ...]:
    start = mul(index.variable(index.ceildiv(var.extent, width)), width)
    [first], lanes = substitute([offset], {var: start}), []
    for lane in range(width):
        if not isinstance(
            gap := sub(substitute([offset], {var: add(start, lane)})[0], first), Const
        ):
            return ()
        lanes.append(gap.value)
    return tuple(lanes) if max(lanes) - min(lanes) < 2 * width else ()


def lane_shuffle(offset: Expr, var: Var, width: int) -> tuple[int, ...]:
    """Each lane's distance from the first, if that is short and the same in every vector."""
    return () if offset.reads else _shuffle(offset, var, width)


def is_mostly_contiguous(offset: Expr, var: Var) -> bool:
    """Whether `offset` is piecewise affine, and contiguous halfway along `var`.

    An index that is clamped, wrapped or reflected is so.
    """
    if offset.reads or estimate(var.extent) < 2 * _LANES or pieces([offset], var) is None:
        return False
    middle: dict[Expr, Expr] = {x: const(estimate(x.extent) // 2) for x in variables(offset)}
    first, last = (
        ShapeEnv(None)[substitute([offset], {**middle, var: add(middle[var], lane)})[0]]
        for lane in (0, _LANES - 1)
    )
    return bool(last - first == _LANES - 1)


@functools.lru_cache(maxsize=256)
def is_upsampling(offset: Expr, var: Var) -> bool:
    """Whether `offset` moves by less than one element a step, halfway along `var`."""
    if offset.reads or not isinstance(var.extent, Const) or var.extent.value < _LANES:
        return False
    start = (var.extent.value - _LANES) // 2
    first, last = (substitute([offset], {var: const(start + n)})[0] for n in (0, _LANES - 1))
    return isinstance(span := sub(last, first), Const) and abs(span.value) < _LANES


def pieces(roots: Sequence[Expr], var: Var) -> list[Expr] | None:
    """Values that say which affine piece of `roots` holds; None if they have no such pieces.

    Each is monotonic, so `roots` are affine between two points at which they all agree.
    """
    found: list[Expr] = []
    for part in walk(roots, lambda x: x.args if var in x.free and x is not var else ()):
        match part if var in part.free and part is not var else None:
            case None | Apply("where" | "and" | "or" | "not"):
                pass
            case Poly(terms) if all(sum(var in x.free for x in atoms) <= 1 for atoms, _ in terms):
                pass
            case Apply("minimum" | "maximum", (left, right)):
                found.append(index.at_least(left, right))
            case Apply("abs" | "nonnegative", (value,)):
                found.append(index.at_least(value, 0))
            case Apply("index_div" | "index_mod", (value, divisor)):
                found.append(index.floordiv(value, divisor))
            case _:
                return None
    return found


def can_transpose(accesses: Sequence[Load], across: Var, down: Var) -> bool:
    """Whether there are `accesses` strided along `across`, all with unit stride along `down`."""

    def is_transposed(load: Load) -> bool:
        far, near = (polynomials.stride(load.index[0], var) for var in (across, down))
        is_plain = load.mask is TRUE and load.dtype != BOOL
        return is_plain and near is ONE and far is not None and far.is_size

    fits = nonnegative(add(down.extent, -SQUARE))
    strided = [load for load in accesses if access_cost(load.index[0], across) > 1]
    return bool(strided) and all(map(is_transposed, strided)) and fits


def fills_lanes(var: Var) -> bool:
    """Whether an inner loop is long enough to be vectorized."""
    return not var.extent.is_size or estimate(var.extent) >= 4


def cheapest(
    roots: Sequence[Expr], options: Sequence[Var | None], counters: Sequence[Var]
) -> Var | None:
    """The cheapest of `options` to vectorize, and the first on a tie. None means scalar code.

    An inner loop that does not depend on the chosen variable is assumed to be vectorized itself.
    """
    parts = subexpressions(roots)
    inner = {v for part in parts for v in bound_by(part) if fills_lanes(v)}
    inner -= {*options}  # passes share a variable
    costs = dict.fromkeys(options, 0.0)
    for part in (part for part in parts if part.reads):
        free = [var for var in variables(part) if var not in counters]
        count = estimate(*(v.extent for v in free))
        apart = min(cost(part, v) for v in (None, *(v for v in free if v in inner)))
        for var in options:
            costs[var] += (cost(part, var) if var in free else apart) * count
    return min(options, key=costs.__getitem__)


def cost(expr: Expr, var: Var | None) -> float:
    """The cost per element of `expr` when `var` is vectorized. A scalar load costs 1."""
    scalar = scalar_cost(expr)
    if var is None:
        return scalar
    lane = access_cost(expr.index[0], var) if isinstance(expr, Load) else scalar / 8
    if isinstance(expr, Load) and polynomials.stride(expr.index[0], var) is const(2):
        lane = min(lane, 0.5)  # two vectors and a shuffle
    return lane * 8 / min(estimate(var.extent), 8)


def width(roots: Sequence[Expr], var: Var, target: Target, registers: int) -> int:
    """The number of lanes for `var`: up to `registers` full vectors, if its extent fills them."""
    parts = [part for part in subexpressions(roots) if var in part.free]
    values = (part for part in parts if part.reads and not isinstance(part, Poly))
    lanes = target.lanes(max([4, *(value.dtype.itemsize for value in values)]))
    scattered = any(isinstance(p, Load) and access_cost(p.index[0], var) > 0.125 for p in parts)
    if scattered or sum(map(is_costly, parts)) > 1 or len(parts) > 48:
        registers = 1 if scattered else min(registers, 2)
    if not isinstance(var.extent, Const):
        return lanes * min(registers, 2)
    length: int = var.extent.value
    while registers > 1 and length % (lanes * registers) and length < 8 * lanes * registers:
        registers //= 2
    return min(lanes * registers, 1 << (length - 1).bit_length())
