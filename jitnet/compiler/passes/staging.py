"""Kernels that layout adds ahead of another: repacking an operand, and cutting a long sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, Reduce, Var, const
from jitnet.compiler.ir.graph import Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.target import Repacking

_MOST_PARTS = 1 << 23  # elements of partial results


def repacked(
    load: Load, rows: Sequence[Var], depth: Sequence[Var], wanted: Repacking
) -> tuple[Kernel, Expr] | None:
    """A kernel that copies all that `load` reads, and the load of that copy.

    The copy holds the zeros of any padding. `rows` are the reader's other loops.
    """
    source = source_of(load)
    ends = [
        [
            intervals.symbolic_bound(i, upper=upper) if i.free & {*rows, *depth} else i
            for i in load.index
        ]
        for upper in (False, True)
    ]
    lows, highs = ([end for end in side if end is not None] for side in ends)
    padding = build.inside(load.index, source.shape)
    if load.mask not in (TRUE, padding) or None in ends[0] + ends[1]:
        return None
    shape = tuple(add(sub(high, low), 1) for low, high in zip(lows, highs, strict=True))
    copy, axes = Temporary(shape, wanted.dtype), tuple(map(index.variable, shape))
    position = tuple(map(add, axes, lows))
    value = build.load(source, position, build.inside(position, source.shape))
    # Summed axes go last, and whole ones after windows. A batch axis stays in front.
    summed = [n for n, i in enumerate(load.index) if not i.free.isdisjoint(depth)]
    ranks = {axes[n]: 1 + (load.index[n] in depth) for n in summed if n or summed == [0]}
    ranks |= {axis: 3 for axis, i in zip(axes, load.index, strict=True) if wanted.along in i.free}
    order = sorted((a for a in axes if isinstance(a, Var)), key=lambda a: ranks.get(a, 0))
    stage = Kernel(tuple(order), (Store(copy, axes, build.cast(value, wanted.dtype)),))
    return stage, Load(copy, tuple(map(sub, load.index, lows)), TRUE)


def in_parts(
    kernel: Kernel, total: Reduce, over: Sequence[Var], longest: int, exact: bool
) -> tuple[Kernel, Kernel] | None:
    """A kernel for parts of a reduction of about `longest` steps, and `kernel` combining them.

    `over` is its loops, outermost first. With `exact`, all parts are equally long.
    """
    inner, outer = list(over), list[Expr]()
    while len(inner) > 1 and trip_count(inner[1:]) > longest:
        outer.append(inner.pop(0))
    body, cut = total.body, inner[0]
    if step := _step(cut.extent, max(longest // trip_count(inner[1:]), 1), exact):
        count = index.ceildiv(cut.extent, step)
        outer.append(part := index.variable(count))
        within = index.variable(index.minimum(const(step), sub(cut.extent, mul(part, step))))
        [body] = substitute([body], {cut: add(mul(part, step), within)})
        inner[:1] = [within] if isinstance(within, Var) else []
    parts = [var for var in outer if isinstance(var, Var)]
    axes = (*parts, *kernel.axes)
    if not parts:
        return None
    if trip_count(axes) > _MOST_PARTS:
        return (
            in_parts(kernel, total, over, 2 * longest, exact)
            if longest < trip_count(over)
            else None
        )
    partial = Temporary(tuple(axis.extent for axis in axes), total.dtype)
    store = Store(partial, axes, build.reduce(total.op, inner, body))
    combined = build.reduce(total.op, parts, Load(partial, axes, TRUE))
    roots = rewrite(kernel.roots, done={total: combined})
    return replace(kernel, axes=axes, stores=(store,)), kernel.with_roots(roots)


def _step(length: Expr, most: int, exact: bool) -> int | None:
    """How many steps of a loop go into one part. A divisor of `length` that is round is best."""
    if isinstance(length, Const) and length.value <= most:
        return None
    if not exact:
        return 1 << most.bit_length() - 1
    steps = range(most + most // 4, most // 2, -1)
    divisors = (n for n in steps if index.is_multiple(length, n))
    return max(divisors, key=lambda n: (n % 64 == 0, n % 8 == 0, -abs(n - most)), default=None)
