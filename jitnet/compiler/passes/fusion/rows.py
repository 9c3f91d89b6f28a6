"""Row fusion: moves a kernel up into the reduction whose rows it reads, even if those are stored.

    m[i] = add(x[i, j] for j); r[i] = f(m[i]); y[i, j] = g(x[i, j], m[i], r[i])   ->   one kernel

`fuse` leaves them apart where the statistics have several readers, as when a norm saves them for
its gradient or updates a running mean. It is safe if the reduction is the last launch that the
kernel depends on, and each row reads only its own results.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from jitnet.compiler.analysis.contraction import match_contraction, match_depthwise
from jitnet.compiler.analysis.loops import inner_loops, subexpressions, trip_count
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Reduce, Source, Var, loads
from jitnet.compiler.ir.graph import Compute, Node
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.target import CostModel

_MAX_STORES, _MAX_KERNEL_SIZE = 8, 320  # the latter in expressions


def fuse_rows(steps: Steps, outputs: Collection[Node], cost_model: CostModel) -> Steps:
    """Merges kernels into the reductions before them, and drops the stores that none then reads."""
    readers = Counter[Source]([*outputs, *_uses(steps)])
    writers = Counter(x.target for step in _kernels(steps) for x in step.stores)

    def fused(steps: Steps) -> list[Step]:
        found: list[Step] = []
        written: dict[Source, int] = {}
        for step in steps:
            if isinstance(step, HostLoop):
                found.append(replace(step, steps=tuple(fused(step.steps))))
                written.clear()
                continue
            read = _sources(step.kernel)
            place = max((written.get(source, -1) for source in read), default=-1)
            first = found[place] if place >= 0 else None
            is_whole = all(writers[x.target] == 1 for x in step.kernel.stores)
            if (
                is_whole
                and isinstance(first, Launch)
                and (both := _merged(first, step, cost_model))
            ):
                readers.subtract([*read, *_sources(first.kernel)])
                readers.update(_sources(both.kernel))
                found[place] = both
            else:
                place = len(found)
                found.append(step)
            written |= {store.target: place for store in step.kernel.stores}
        return [_without_dead_stores(step, readers) for step in found]

    return fused(steps)


def _kernels(steps: Steps) -> Iterator[Kernel]:
    for step in steps:
        yield from _kernels(step.steps) if isinstance(step, HostLoop) else [step.kernel]


def _sources(kernel: Kernel) -> set[Source]:
    return {load.source for load in loads(*kernel.roots)}


def _uses(steps: Steps) -> Iterator[Source]:
    """Each buffer, once for each kernel or host loop that reads it."""
    for step in steps:
        if isinstance(step, HostLoop):
            yield from (*step.loop.sources, *_uses(step.steps))
        else:
            yield from _sources(step.kernel)


def _without_dead_stores(step: Step, readers: Counter[Source]) -> Step:
    if isinstance(step, HostLoop) or not _is_plain(step.kernel):
        return step
    live = tuple(store for store in step.kernel.stores if readers[store.target])
    is_changed = 0 < len(live) < len(step.kernel.stores)
    return replace(step, kernel=replace(step.kernel, stores=live)) if is_changed else step


def _is_plain(kernel: Kernel) -> bool:
    is_stored = (x.mask is TRUE and isinstance(x.target, Compute) for x in kernel.stores)
    return all(is_stored) and not (kernel.sequential or kernel.is_flash or kernel.is_fallback)


def _merged(first: Launch, second: Launch, cost_model: CostModel) -> Launch | None:
    reducing, reading = first.kernel, second.kernel
    if not (_is_plain(reducing) and _is_plain(reading) and (rows := _rows(reducing, reading))):
        return None
    if not _shares_rows(reducing, reading, rows, cost_model):
        return None
    stores = reducing.with_roots(substitute(reducing.roots, rows)).stores
    values: dict[Expr, Expr] = {Load(x.target, x.index, TRUE): x.value for x in stores}
    kernel = reading.with_roots(rewrite(reading.roots, done=values))
    kernel = replace(kernel, stores=(*stores, *kernel.stores))
    if len(kernel.stores) > _MAX_STORES or len(subexpressions(kernel.roots)) > _MAX_KERNEL_SIZE:
        return None
    origins = tuple(dict.fromkeys((*first.origins, *second.origins)))
    return replace(second, kernel=kernel, origins=origins)


def _rows(reducing: Kernel, reading: Kernel) -> dict[Expr, Expr] | None:
    """For each axis of `reducing`, the axis of `reading` that takes its results one to one."""
    stores, rows = {store.target: store for store in reducing.stores}, dict[Expr, Expr]()
    for load in (x for x in loads(*reading.roots) if x.source in stores):
        pairs = [*zip(stores[load.source].index, load.index, strict=True)]
        pairs = [pair for pair in pairs if pair != (ZERO, ZERO)]
        if load.mask is not TRUE or {own for own, _ in pairs} != {*reducing.axes}:
            return None
        for own, other in pairs:
            is_axis = isinstance(own, Var) and isinstance(other, Var) and other in reading.axes
            if not (is_axis and own.args == other.args and rows.setdefault(own, other) is other):
                return None
    return rows if len({*rows.values()}) == len(reducing.axes) else None


def _shares_rows(
    reducing: Kernel, reading: Kernel, rows: dict[Expr, Expr], cost_model: CostModel
) -> bool:
    """Whether the threads that reduce a row can do the rest, at no cost to their parallelism."""
    own, others = inner_loops(reducing), inner_loops(reading)
    nests = {isinstance(x, Reduce) and tuple(var.extent for var in x.over) for x in (*own, *others)}
    if not own or len(nests) > 1 or not (nest := nests.pop()):
        return False
    if any(match_contraction(x) or match_depthwise(x) for x in (reducing, reading)):
        return False
    is_per_row = all(x.free == {*reducing.axes} for x in own)
    if not (is_per_row and all(x.free == {*rows.values()} for x in others)):
        return False
    count, rest = trip_count(reducing.axes), reading.axes[len(rows) :]
    if not (rest or others):
        return True
    streamed = {x.source for x in loads(own[0]) if x.index and not x.index[-1].free <= rows.keys()}
    is_row = {*rows.values()}.isdisjoint(rest) and tuple(x.extent for x in rest) in ((), nest)
    results = {store.target for store in reducing.stores}
    can_split = not (rest or any(x.source in results for x in loads(*others)))
    is_parallel = can_split or not (
        cost_model.needs_split_reduction(own[0], count)
        or cost_model.underutilizes(count, trip_count(rest))
    )
    return is_row and is_parallel and bool(streamed & _sources(reading))
