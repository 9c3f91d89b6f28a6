"""Kernels that layout adds ahead of another: repacking an operand, and cutting a long sum."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler import build, index, polynomials, ranges
from jitnet.compiler.ir import TRUE, ZERO, Const, Expr, Load, Reduce, Var, const
from jitnet.compiler.nodes import Node, source_of
from jitnet.compiler.polynomials import add, mul, sub
from jitnet.compiler.program import Kernel, Store
from jitnet.compiler.rewriting import rewrite, substitute
from jitnet.compiler.sizes import estimate

_DEEPEST_PRODUCT = 1536  # steps for which both operands of a tile still stay in cache
_LONGEST_SUM = 1 << 14
_MOST_PARTS = 1 << 22  # elements of partial results


def repacked(load: Load, depth: Sequence[Var]) -> tuple[Kernel, Expr] | None:
    """A kernel that copies all that `load` reads, and the load of that copy.

    The copy holds the zeros of any padding, and the sum over `depth` runs along its memory.
    """
    source = source_of(load)
    ends = [[ranges.extreme(i, upper=upper) for i in load.index] for upper in (False, True)]
    lows, highs = ([end for end in side if end is not None] for side in ends)
    padding = build.inside(load.index, source.shape)
    if load.mask not in (TRUE, padding) or None in ends[0] + ends[1]:
        return None
    shape = tuple(add(sub(high, low), 1) for low, high in zip(lows, highs, strict=True))
    copy, axes = Node(shape, source.dtype), tuple(map(index.variable, shape))
    position = tuple(map(add, axes, lows))
    value = build.load(source, position, build.inside(position, source.shape))
    # Summed axes go last, and whole ones after windows. A batch axis stays in front.
    summed = [n for n, i in enumerate(load.index) if not i.free.isdisjoint(depth)]
    ranks = {axes[n]: 1 + (load.index[n] in depth) for n in summed if n or summed == [0]}
    order = sorted((a for a in axes if isinstance(a, Var)), key=lambda a: ranks.get(a, 0))
    stage = Kernel(tuple(order), (Store(copy, axes, value),))
    return stage, Load(copy, tuple(map(sub, load.index, lows)), TRUE)


def in_parts(
    kernel: Kernel, total: Reduce, over: Sequence[Var], product: bool
) -> tuple[Kernel, Kernel] | None:
    """A kernel for the parts of a long reduction, and `kernel` combining them instead.

    `over` is its loops, outermost first. The cuts depend on the shapes alone, never on threads.
    """
    longest, outputs = (
        _DEEPEST_PRODUCT if product else _LONGEST_SUM,
        estimate(*(a.extent for a in kernel.axes)),
    )
    if estimate(*(var.extent for var in over)) <= 2 * longest or (not product and outputs > 256):
        return None
    inner, outer = list(over), list[Expr]()
    while len(inner) > 1 and estimate(*(var.extent for var in inner[1:])) >= longest // 4:
        outer.append(inner.pop(0))
    body, rest = total.body, estimate(*(var.extent for var in inner[1:]))
    if (step := _step(inner[0].extent, longest // rest, exact=product)) is not None:
        count = index.quotient(add(inner[0].extent, step - 1), const(step))
        outer.append(part := index.variable(count))
        short = index.minimum(const(step), sub(inner[0].extent, mul(part, step)))
        within = index.variable(short)
        [body] = substitute([body], {inner[0]: add(mul(part, step), within)})
        inner[:1] = [within] if isinstance(within, Var) else []
    parts = [var for var in outer if isinstance(var, Var)]
    if not parts or outputs * estimate(*(var.extent for var in parts)) > _MOST_PARTS:
        return None
    axes = (*parts, *kernel.axes)
    partial = Node(tuple(axis.extent for axis in axes), total.dtype)
    first = Kernel(axes, (Store(partial, axes, build.reduce(total.op, inner, body)),))
    combined = build.reduce(total.op, parts, Load(partial, axes, TRUE))
    return first, kernel.with_roots(rewrite(kernel.roots, done={total: combined}))


def _step(length: Expr, most: int, exact: bool) -> int | None:
    """How many steps of a loop go into one part; a divisor of `length`, if that must be `exact`."""
    if isinstance(length, Const) and length.value <= most:
        return None
    if not exact:
        return max(most, 1)
    fitting = (
        n for n in range(most, most // 4, -1) if polynomials.divide(length, const(n))[1] is ZERO
    )
    return next(fitting, None)
