"""Horizontal fusion: the small pointwise kernels of a dependency level become one.

    for i < 8: a[i] = f(i);  for i < 2: b[i] = g(i)
    ->  for i < 8: a[i] = f(i); b[min(i, 1)] = g(min(i, 1)) if i < 2

Each takes a GPU the time of its launch, even where they overlap. It is safe since they are
independent. Equal kernels stay apart, to become one multi-tensor launch.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.ir.expr import Const, Expr, const
from jitnet.compiler.ir.kernel import Commit, HostLoop, Launch, Step, Steps, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.in_place.accesses import Access
from jitnet.compiler.passes.launch_builder import Inlining, outlined, over
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.renaming import Renaming

_MAX_KERNELS = 4  # a thread does the work of all, one after another


def fuse_small_maps(steps: Steps) -> Steps:
    """Merges among flat `steps`, which are in the order of their levels."""
    levels: list[list[Step]] = []
    for step in steps:
        if isinstance(step, Launch) and step.is_concurrent:
            levels[-1].append(step)
        else:
            levels.append([step])
    return [step for level in levels for step in _fused(level)]


def _fused(level: Sequence[Step]) -> Steps:
    if isinstance(first := level[0], HostLoop):
        is_undo = isinstance(first.loop, Commit)  # each of its launches runs by itself
        return level if is_undo else [replace(first, steps=tuple(fuse_small_maps(first.steps)))]
    launches = [step for step in level if isinstance(step, Launch)]
    copies = Counter(launch.kernel for launch in launches)
    small = [x for x in launches if len(copies) > 1 and copies[x.kernel] == 1 and _is_small_map(x)]
    groups = (small[n : n + _MAX_KERNELS] for n in range(0, len(small), _MAX_KERNELS))
    found = [*(x for x in launches if x not in small), *map(_merged, groups)]
    if len(found) == len(level):
        return level
    return [replace(launch, is_concurrent=n > 0) for n, launch in enumerate(found)]


def _is_small_map(launch: Launch) -> bool:
    """One that works in place is left out, since its last element is computed more than once."""
    kernel = launch.kernel
    is_static = all(isinstance(axis.extent, Const) for axis in kernel.axes)
    if not (is_static and 0 < trip_count(kernel.axes) <= OPTIONS.max_merged_map):
        return False
    is_ordered = kernel.sequential or any(store.combine for store in kernel.stores)
    if is_ordered or kernel.counters or inner_loops(kernel):
        return False
    return not (kernel.runtime_sizes or (access := Access(launch)).reads & access.writes)


def _merged(group: Sequence[Launch]) -> Launch:
    if len(group) == 1:
        return group[0]
    number = index.variable(const(max(trip_count(x.kernel.axes) for x in group)))
    stores = (store for launch in group for store in _stores(launch, number))
    origins = tuple(dict.fromkeys(itertools.chain(*(x.origins for x in group))))
    return outlined(replace(group[0], origins=origins), over([number], *stores), Renaming())


def _stores(launch: Launch, number: Expr) -> Iterator[Store]:
    """The stores of the iteration `number`, with nodes for their buffers."""
    axes, last = launch.kernel.axes, const(trip_count(launch.kernel.axes) - 1)
    position = index.unravel(index.minimum(number, last), [axis.extent for axis in axes])
    for store in Inlining(launch, dict(zip(axes, position, strict=True))).kernel().stores:
        yield replace(store, mask=build.all_of([store.mask, index.at_least(last, number)]))
