"""Horizontal fusion: merges reductions over the same data, so that it is read once.

    s[c] = add(x[i, c] for i); q[c] = add(x[i, c] ** 2 for i)    ->    one kernel with both stores

It is safe within a dependency level. GEMMs that share an operand stay apart, as they gain nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.ir.expr import Expr, Load, Reduce, Source, loads
from jitnet.compiler.ir.kernel import Buffer, HostLoop, Launch, Step, Steps
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

_MAX_STORES = 4


def fuse_horizontally(steps: Steps) -> Steps:
    """Merges the sibling reductions within each dependency level."""
    found: list[Step] = []
    readers: dict[Hashable, int] = {}
    for step in steps:
        if isinstance(step, HostLoop):
            found.append(HostLoop(step.loop, tuple(fuse_horizontally(step.steps))))
            continue
        readers, reads = readers if step.is_concurrent else {}, list(_streamed(step))
        for number in (readers[x] for x in reads if x in readers):
            first = found[number]
            if isinstance(first, Launch) and len(first.kernel.stores) < _MAX_STORES:
                found[number] = _joined(first, step)
                break
        else:
            number = len(found)
            found.append(step)
        readers |= dict.fromkeys(reads, number)
    return found


def _streamed(launch: Launch) -> Iterator[Hashable]:
    """If `launch` stores a plain reduction: each load of every iteration, with those loops."""
    kernel, [store, *others] = launch.kernel, launch.kernel.stores
    if others or store.combine or kernel.sequential or kernel.counters or kernel.pattern:
        return
    if isinstance(reduction := store.value, Reduce) and inner_loops(kernel) == [reduction]:
        loops = *kernel.axes, *reduction.over
        for load in loads(reduction):
            if load.free >= {*loops} and not any(part.reads for part in load.args):
                yield kernel.axes, reduction.over, launch.operands[load.source.serial], load.args


def _joined(first: Launch, second: Launch) -> Launch:
    operands = (*first.operands, *(x for x in second.operands if x not in first.operands))

    def moved(buffer: Source) -> Buffer:
        assert isinstance(buffer, Buffer)
        return replace(buffer, serial=operands.index(second.operands[buffer.serial]))

    def change(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load):
            return Load(moved(old.source), tuple(args[:-1]), args[-1])
        return rebuild(old, args)

    roots = rewrite(second.kernel.roots, change, enter=lambda expr: expr.reads)
    stores = (replace(x, target=moved(x.target)) for x in second.kernel.with_roots(roots).stores)
    kernel = replace(first.kernel, stores=(*first.kernel.stores, *stores))
    origins = tuple(dict.fromkeys((*first.origins, *second.origins)))
    return replace(first, kernel=kernel, origins=origins, operands=operands)
