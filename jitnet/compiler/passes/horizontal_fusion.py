"""Merging reductions that pass over the same data, so that it is read once.

Such are the two sums of a batch norm, and the two of its gradient. Products that share a factor
stay apart, since they take no longer side by side.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from jitnet.compiler.analysis.contraction import match_contraction
from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.ir.expr import Expr, Load, Reduce, Source, loads
from jitnet.compiler.ir.kernel import Buffer, Launch
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

_LARGE = 1 << 20  # elements, below which the second reader finds them in the cache
_MOST_STORES = 4


def merged(launches: Iterable[Launch]) -> list[Launch]:
    """`launches`, which are laid out and need nothing of each other, with siblings as one."""
    found: list[Launch] = []
    readers: dict[Hashable, int] = {}
    for launch in launches:
        passes = list(_passes(launch))
        elders = (readers[x] for x in passes if x in readers)
        number = next((n for n in elders if len(found[n].kernel.stores) < _MOST_STORES), len(found))
        if number < len(found):
            found[number] = _joined(found[number], launch)
        else:
            found.append(launch)
        readers |= dict.fromkeys(passes, number)
    return found


def _passes(launch: Launch) -> Iterator[Hashable]:
    """If `launch` stores a plain reduction: each large read, with the loops that it lies in."""
    kernel = launch.kernel
    [store, *others], total = kernel.stores, kernel.stores[0].value
    if (
        others
        or not isinstance(total, Reduce)
        or kernel.sequential
        or kernel.counters
        or store.combine
    ):
        return
    loops = *kernel.axes, *total.over
    if (
        trip_count(loops) >= _LARGE
        and inner_loops(kernel) == [total]
        and not match_contraction(kernel)
    ):
        for load in loads(total):
            if load.free >= {*loops} and not any(part.reads for part in load.args):
                yield kernel.axes, total.over, launch.operands[load.source.serial], load.args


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
