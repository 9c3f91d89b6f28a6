"""Sibling fusion: merges independent reductions over the same loops, which then share one pass.

    a[i] = add(f(i, j) * u[j] for j); b[i] = add(f(i, j) * v[j] for j)    ->    one kernel

The VJP of a formula with several operands has that form. It is safe if nothing between the two
launches reads what the first writes, or writes what it uses.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.analysis.contraction import match_contraction, match_depthwise
from jitnet.compiler.analysis.loops import inner_loops, subexpressions
from jitnet.compiler.ir.expr import TRUE, Expr, Reduce, Source, loads
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps
from jitnet.compiler.symbolic.rewriting import substitute

_MAX_STORES, _MAX_DISTANCE = 8, 24
_MAX_KERNEL_SIZE = 640  # expressions, before those that the siblings share are merged


class _Summary(NamedTuple):
    reads: set[Source]
    writes: set[Source]
    nest: Hashable
    """The extents of its loops, or None if it cannot be merged."""
    streamed: set[Hashable]
    """What it loads in every iteration of those, and along which axes."""


def fuse_siblings(steps: Steps) -> Steps:
    """Moves each launch down into a later one that streams the same operand."""
    fused: list[Step] = []
    summaries: list[_Summary] = []
    for step in steps:
        if isinstance(step, HostLoop):
            fused.append(replace(step, steps=tuple(fuse_siblings(step.steps))))
            summaries = []
            continue
        summary = _summary(step.kernel)
        while (back := _sibling(summary, summaries)) and (merged := _merged(fused[-back], step)):
            del fused[-back], summaries[-back]
            step, summary = merged, _summary(merged.kernel)
        fused.append(step)
        summaries.append(summary)
    return fused


def _summary(kernel: Kernel) -> _Summary:
    read, writes = loads(*kernel.roots), {store.target for store in kernel.stores}
    summary = _Summary({load.source for load in read}, writes, None, set())
    loops, axes = inner_loops(kernel), {*kernel.axes}
    is_plain = all(store.mask is TRUE and not store.combine for store in kernel.stores)
    if not (loops and is_plain) or kernel.sequential or kernel.is_flash:
        return summary
    if not all(isinstance(x, Reduce) and x.free >= axes for x in loops):
        return summary
    nests = {tuple(var.extent for var in x.over) for x in loops if isinstance(x, Reduce)}
    if len(nests) > 1 or match_contraction(kernel) or match_depthwise(kernel):
        return summary
    [nest] = nests
    widest = max((len(load.free) for load in read), default=0)
    streamed: set[Hashable] = {
        (x.source, *(i.free <= axes for i in x.index)) for x in read if len(x.free) == widest
    }
    return summary._replace(nest=(nest, *(x.extent for x in kernel.axes)), streamed=streamed)


def _sibling(later: _Summary, earlier: list[_Summary]) -> int | None:
    """How far back the nearest launch lies that can move down into `later`."""
    used, written = set(later.reads), set(later.writes)
    for back, other in enumerate(earlier[: -_MAX_DISTANCE - 1 : -1] if later.nest else (), 1):
        is_free = not (other.writes & (used | written) or other.reads & written)
        if is_free and other.nest == later.nest and other.streamed & later.streamed:
            return back
        used |= other.reads
        written |= other.writes
    return None


def _merged(first: Step, second: Launch) -> Launch | None:
    assert isinstance(first, Launch)
    values = dict[Expr, Expr](zip(first.kernel.axes, second.kernel.axes, strict=True))
    stores = first.kernel.with_roots(substitute(first.kernel.roots, values)).stores
    kernel = replace(second.kernel, stores=(*stores, *second.kernel.stores))
    if len(kernel.stores) > _MAX_STORES or len(subexpressions(kernel.roots)) > _MAX_KERNEL_SIZE:
        return None
    origins = tuple(dict.fromkeys((*first.origins, *second.origins)))
    return replace(second, kernel=kernel, origins=origins)
