"""The initial lowering of a materialized node to kernels, before anything is fused into them."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.analysis.segments import segments
from jitnet.compiler.ir.expr import ONE, ZERO, Const, Expr
from jitnet.compiler.ir.graph import Compute, Node, Scan, Scatter, Sort
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.canonicalize import copy
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

MAX_SEGMENTS = 4
"""A concatenation of more segments than this always gets a kernel for each."""

_SMALL = 1 << 12  # elements below which one more kernel costs more than masks do


def lower_compute(target: Node, node: Compute, before: tuple[Expr, ...] = ()) -> list[Kernel]:
    """Kernels that store `node` in `target`, with the leading indices `before`."""
    parts = segments(node)
    if len(parts) == 1 or (len(parts) <= MAX_SEGMENTS and estimate(*node.shape) < _SMALL):
        return [over(node.axes, Store(target, (*before, *node.axes), node.body))]
    nests = (part.nest(node) for part in parts)
    return [over(axes, Store(target, (*before, *at), value)) for axes, at, value in nests]


def lower_scatter(node: Scatter) -> list[Kernel]:
    """A copy of the base, and then the updates, serially along axes that may collide."""

    def separates(axis: Expr) -> bool:
        steps = (polynomials.stride(i, axis) for i in node.index if i.free == {axis})
        return any(isinstance(step, Const) and step is not ZERO for step in steps)

    update = Store(node, node.index, node.value, node.mask, node.combine)
    ragged = {x for axis in node.domain if not build.extent(axis).is_size for x in axis.free}
    serial = [axis for axis in node.domain if axis in ragged or not separates(axis)]
    return [*lower_compute(node, copy(node.base)), over(node.domain, update, serial=serial)]


def lower_scan(node: Scan, parts: Sequence[Node]) -> Kernel:
    """A kernel in which each iteration loads the states that the previous one stored."""
    before = states_before(node.axes, node.axis, parts, node.initial)
    values = substitute(node.yields, dict(zip(node.states, before, strict=True)))
    stores = (Store(part, node.axes, value) for part, value in zip(parts, values, strict=True))
    return over(node.axes, *stores, serial=[node.axes[node.axis]])


def states_before(
    axes: Sequence[Expr], along: int, parts: Sequence[Node], initial: Sequence[Expr]
) -> list[Expr]:
    """The states at the start of a scan's step, given the buffer and first value of each."""
    later = index.at_least(axes[along], 1)
    before = tuple(sub(i, 1) if n == along else i for n, i in enumerate(axes))
    return [
        build.apply("where", later, build.load(part, before, later), first)
        for part, first in zip(parts, initial, strict=True)
    ]


def lower_sort(node: Sort) -> Kernel:
    """A kernel that argsorts each row of keys."""
    keys = copy(node.keys)
    if node.shape[-1] is ONE:
        return over(keys.axes, Store(node, keys.axes, ZERO))
    kernel = over(keys.axes, Store(node, keys.axes, keys.body), serial=keys.axes[-1:])
    return Kernel(kernel.axes, kernel.stores, kernel.sequential, sorts=True)
