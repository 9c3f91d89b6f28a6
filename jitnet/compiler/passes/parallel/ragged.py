"""Flattens a ragged scatter, so that it can be sorted like any other.

    for i, k < n[i]: y[f(i, k)] += ...    ->    for p < capacity: y[f(row[p], step[p])] += ...

The ranges' total length has no useful bound, so a host loop takes `capacity` updates at a time.
Ranges that do not overlap, as in CSR, need one iteration.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.analysis.scatters import is_atomic, is_long, is_scatter
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import ONE, ZERO, Expr, Load, Var, const, loads
from jitnet.compiler.ir.graph import Loop, Scope, source_of
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.passes.launch_builder import LaunchBuilder, over
from jitnet.compiler.passes.parallel.fixed_point import suits_fixed_point
from jitnet.compiler.passes.parallel.primitives import ROW_BITS, Numbering
from jitnet.compiler.passes.tiling.regions import nodes_of, written_by
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.compiler.symbolic.renaming import canonical
from jitnet.compiler.symbolic.rewriting import substitute

_REASON = "it numbers the updates of a ragged scatter"


def flatten_ragged_scatters(steps: Steps) -> Steps:
    """Replaces long scatter-adds over a ragged domain by a loop of rectangular ones.

    Each waits until its target is needed, so that those of one domain share a loop and a sort.
    """
    found: list[Step] = []
    delayed: dict[Hashable, list[Launch]] = {}
    for step in steps:
        for key, group in [*delayed.items()]:
            if isinstance(step, HostLoop) or written_by(group) & nodes_of([step]):
                found += _flattened(delayed.pop(key))
        if isinstance(step, HostLoop):
            found.append(replace(step, steps=tuple(flatten_ragged_scatters(step.steps))))
        elif _is_worth_flattening(kernel := step.kernel):
            key = canonical([*_rows(kernel), kernel.ragged[0]])
            delayed.setdefault(key, []).append(step)
        else:
            found.append(step)
    return [*found, *(step for group in delayed.values() for step in _flattened(group))]


def _is_worth_flattening(kernel: Kernel) -> bool:
    if not (kernel.ragged and is_scatter(kernel) and kernel.stores[0].combine == "add"):
        return False
    is_light = not inner_loops(kernel) and all(
        spanned(x, kernel.ragged[:1]) is ONE for x in loads(*kernel.roots)
    )
    has_short_ranges = is_light and suits_fixed_point(kernel)  # as those of ties are
    return is_long(kernel) and not (is_atomic(kernel) or has_short_ranges)


def _rows(kernel: Kernel) -> list[Var]:
    return [axis for axis in kernel.axes if axis in kernel.ragged[0].extent.free]


def _flattened(group: Sequence[Launch]) -> list[Step]:
    domains = {x: [*_rows(x.kernel), x.kernel.ragged[0]] for x in group}
    *rows, var = domains[group[0]]
    sizes = (spanned(load, domains[x]) for x in group for load in loads(*x.kernel.roots))
    capacity = functools.reduce(index.maximum, sizes, product(row.extent for row in rows))
    outer, body = (LaunchBuilder(group[0].origins, _REASON) for _ in range(2))
    total = (updates := Numbering(outer, rows, var.extent)).total
    count = outer.stored((), index.floordiv(add(total, capacity, -1), capacity))
    scope = Scope(index.variable(const(2**ROW_BITS)), exact=False, parent=None)
    wanted = add(mul(scope.counter, capacity), slot := index.variable(capacity))
    number = index.minimum(wanted, sub(total, 1))  # the spare slots repeat the last, masked
    row, step = updates.owner(body, slot, number)
    exists = index.at_least(total, add(wanted, 1))
    for launch, domain in domains.items():
        values = dict[Expr, Expr](zip(domain, [*row.values(), step], strict=True))
        flat = replace(launch, kernel=_over_slots(launch.kernel, values, slot, exists))
        body.steps += flatten_ragged_scatters([flat])
    loop = Loop((), BOOL, scope, count, (), (), (), None)
    return [*outer.steps, HostLoop(loop, tuple(body.steps))]


def spanned(load: Load, loops: Sequence[Var]) -> Expr:
    """The elements along those axes of its source that `loops` take `load` through."""
    sizes = zip(source_of(load).shape, load.index, strict=True)
    steps = ((n, [polynomials.stride(i, x) for x in loops]) for n, i in sizes)
    return product(n for n, own in steps if {*own} - {None, ZERO})


def _over_slots(kernel: Kernel, values: dict[Expr, Expr], slot: Expr, exists: Expr) -> Kernel:
    [old], others = kernel.stores, [axis for axis in kernel.axes if axis not in values]
    value, mask, *rest = substitute([old.value, old.mask, *old.index, *others], values)
    position, axes = rest[: len(old.index)], rest[len(old.index) :]
    serial = [new for axis, new in zip(others, axes, strict=True) if axis in kernel.sequential]
    store = Store(old.target, (*position,), value, build.all_of([mask, exists]), old.combine)
    return over((slot, *axes), store, serial=(slot, *serial))
