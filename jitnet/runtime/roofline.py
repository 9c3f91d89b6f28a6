"""Roofline estimates: the arithmetic and the memory traffic of a kernel's formula."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jitnet.compiler.analysis.attention import Attention
from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import Apply, Expr, Fold, Load, Reduce, Var, walk
from jitnet.compiler.ir.kernel import Launch, Steps
from jitnet.compiler.symbolic.intervals import symbolic_bound
from jitnet.compiler.symbolic.shape_env import ShapeEnv, typical

_OPS_PER_PRIMITIVE = {
    "fma": 2,
    "cast": 0,
    "bitcast": 0,
    "where": 0,
}  # any other operation counts once


class Cost(NamedTuple):
    """An estimate of one launch's work, whatever its schedule."""

    operations: int
    """Arithmetic on data. A multiply-add is two, and a function such as `exp` one."""
    bytes: int
    """Each element that is read or written counts once."""


def runs_of(steps: Steps, sizes: ShapeEnv, runs: int = 1) -> Iterator[tuple[Launch, int]]:
    """How often each launch runs. A fallback counts as never, and a count from data as one."""
    for step in steps:
        if isinstance(step, Launch):
            yield step, 0 if step.kernel.is_fallback else runs
        else:
            times = max(sizes[count], 0) if isinstance(count := step.loop.count, Expr) else 1
            yield from runs_of(step.steps, sizes, runs * times)


def cost_of(launch: Launch, sizes: ShapeEnv) -> Cost:
    """The cost at `sizes`. A data-dependent loop counts at its upper bound, or once without one.

    A group of a grouped GEMM counts at the mean size.
    """
    kernel = launch.kernel

    around: dict[Expr, frozenset[Expr]] = {}  # the loops along which each state of a fold varies
    for fold in reversed([x for x in inner_loops(kernel) if isinstance(x, Fold)]):
        outer = fold.free.union(*(around.get(x, ()) for x in fold.free))
        around |= dict.fromkeys(fold.states, outer | {fold.counter})

    def trip_count(free: Iterable[Expr]) -> int:  # of one launch, so without its host loops
        loops = {var for x in free for var in around.get(x, [x])}
        own = (var for var in loops if isinstance(var, Var) and var not in kernel.counters)
        bounds = (symbolic_bound(typical(var.extent), upper=True) for var in own)
        return math.prod(max(sizes[bound], 0) for bound in bounds if bound is not None)

    attention = kernel.pattern if isinstance(kernel.pattern, Attention) else None

    def children(expr: Expr) -> Iterable[Expr]:
        """Skips attention's row max and row sum, which repeat the scores of its first GEMM."""
        gemms = (attention.qk.reduction, attention.pv.reduction) if attention else (expr,)
        return () if isinstance(expr, Reduce) and expr not in gemms else expr.args

    operations, touched = 0, Counter[int]()  # elements, by operand index
    for expr in walk(kernel.roots, children):
        match expr:
            case Load(source):
                touched[source.serial] += trip_count(expr.free)
            case Reduce(_, over):
                operations += trip_count({*expr.free, *over})
            case Apply(op, _, dtype) if expr.reads and dtype != BOOL:
                operations += _OPS_PER_PRIMITIVE.get(op, 1) * trip_count(expr.free)
    for store in kernel.stores:
        touched[store.target.serial] += trip_count(kernel.axes)
        operations += trip_count(kernel.axes) if store.combine else 0
    private = {store.target.serial for store in kernel.stores if store.is_private}
    traffic = (
        min(touched[number], math.prod(sizes.shape(node.shape))) * node.dtype.itemsize
        for number, node in enumerate(launch.operands)
        if number not in private
    )
    return Cost(operations, sum(traffic))
