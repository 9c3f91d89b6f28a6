"""Chooses the loop to vectorize, and its number of lanes, from a small cost model."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.backends.codegen.vectorization import bound_by
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.loops import subexpressions
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import ONE, TRUE, Const, Expr, Load, Var, variables
from jitnet.compiler.passes.canonicalize import is_costly
from jitnet.compiler.symbolic import polynomials
from jitnet.compiler.symbolic.intervals import nonnegative
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.shape_env import estimate

SQUARE = 4
"""The side of a block that is transposed in registers."""

_COSTLY = 12  # simple operations in a function such as exp or tanh


def access_cost(offset: Expr, var: Var) -> float:
    """The cost per lane of a load or store vectorized over `var`. A scalar access costs 1."""
    if var not in offset.free:
        return 0.125
    step = polynomials.stride(offset, var)
    return 0.125 if step is ONE else 1.25 if step is not None else 2.5


def can_transpose(accesses: Sequence[Load], across: Var, down: Var) -> bool:
    """Whether there are `accesses` strided along `across`, all with unit stride along `down`."""

    def is_transposed(load: Load) -> bool:
        far, near = (polynomials.stride(load.index[0], var) for var in (across, down))
        is_plain = load.mask is TRUE and load.dtype != BOOL
        return is_plain and near is ONE and far is not None and far.is_size

    fits = nonnegative(add(down.extent, -SQUARE))
    strided = [load for load in accesses if access_cost(load.index[0], across) > 1]
    return bool(strided) and all(map(is_transposed, strided)) and fits


def cheapest(roots: Sequence[Expr], options: Sequence[Var | None]) -> Var | None:
    """The cheapest of `options` to vectorize, and the first on a tie. None means scalar code.

    An inner loop that does not depend on the chosen variable is assumed to be vectorized itself.
    """
    parts = subexpressions(roots)
    inner = {v for part in parts for v in bound_by(part)}
    costs = dict.fromkeys(options, 0.0)
    for part in (part for part in parts if part.reads):
        free = variables(part)
        count = estimate(*(v.extent for v in free))
        apart = min(cost(part, v) for v in (None, *(v for v in free if v in inner)))
        for var in options:
            costs[var] += (cost(part, var) if var in free else apart) * count
    return min(options, key=costs.__getitem__)


def cost(expr: Expr, var: Var | None) -> float:
    """The cost per element of `expr` when `var` is vectorized. A scalar load costs 1."""
    scalar = _COSTLY if is_costly(expr) else 1.0
    if var is None:
        return scalar
    lane = access_cost(expr.index[0], var) if isinstance(expr, Load) else scalar / 8
    return lane * 8 / min(estimate(var.extent), 8)


def width(roots: Sequence[Expr], var: Var, target: Target, registers: int) -> int:
    """The number of lanes for `var`: up to `registers` full vectors, if its extent fills them."""
    parts = [part for part in subexpressions(roots) if var in part.free]
    lanes = target.lanes(max([4, *(part.dtype.itemsize for part in parts if part.reads)]))
    scattered = any(isinstance(p, Load) and access_cost(p.index[0], var) > 1 for p in parts)
    if scattered or sum(map(is_costly, parts)) > 1 or len(parts) > 48:
        registers = 1 if scattered else min(registers, 2)
    if not isinstance(var.extent, Const):
        return lanes * min(registers, 2)
    length: int = var.extent.value
    while registers > 1 and length % (lanes * registers) and length < 8 * lanes * registers:
        registers //= 2
    return min(lanes * registers, 1 << (length - 1).bit_length())
