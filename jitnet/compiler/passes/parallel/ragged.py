"""Flattens a ragged scatter, so that it can be sorted like any other.

    for i, k < n[i]: y[f(i, k)] += ...    ->    for p < capacity: y[f(row[p], step[p])] += ...

The ranges' total length has no useful bound, so a host loop takes `capacity` updates at a time.
Ranges that do not overlap, as in CSR, need one iteration.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from jitnet.compiler.analysis.scatters import is_atomic, is_long, is_scatter
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import ZERO, Expr, Load, Var, const, loads
from jitnet.compiler.ir.graph import Loop, Scope, source_of
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches, over
from jitnet.compiler.passes.parallel.primitives import ROW_BITS, count_below, prefix_sums
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.compiler.symbolic.rewriting import substitute

_REASON = "it numbers the updates of a ragged scatter"


def flatten_ragged_scatters(steps: Steps) -> Steps:
    """Replaces each long scatter-add over a ragged domain by a loop of rectangular ones."""
    return expand_launches(_flattened, steps)


def _flattened(launch: Launch) -> list[Step] | None:
    kernel = launch.kernel
    if not (kernel.ragged and is_scatter(kernel) and kernel.stores[0].combine == "add"):
        return None
    if is_atomic(kernel) or not is_long(kernel):
        return None
    var = kernel.ragged[0]
    rows = [axis for axis in kernel.axes if axis in var.extent.free]
    shape = [row.extent for row in rows]
    height, capacity = product(shape), _capacity(kernel, rows, var)

    def unraveled(row: Expr) -> dict[Expr, Expr]:
        return dict(zip(rows, index.unravel(row, shape), strict=True))

    outer, body = (LaunchBuilder(launch.origins, _REASON) for _ in range(2))
    [length] = substitute(
        [index.maximum(var.extent, ZERO)], unraveled(row := index.variable(height))
    )
    ends = prefix_sums(outer, (row,), length)

    def start_of(row: Expr) -> Expr:
        return build.load(ends, (sub(row, 1),), index.at_least(row, 1))

    total = start_of(height)
    count = outer.stored((), index.floordiv(add(total, capacity, -1), capacity))
    scope = Scope(index.variable(const(2**ROW_BITS)), exact=False, parent=None)
    wanted = add(mul(scope.counter, capacity), slot := index.variable(capacity))
    number = index.minimum(wanted, sub(total, 1))  # the spare slots repeat the last, masked
    earlier = count_below(height, lambda row: build.load(ends, (row,)), add(number, 1))
    owner = build.load(body.stored((slot,), earlier), (slot,))
    values = unraveled(owner) | {var: sub(number, start_of(owner))}
    flat = _over_slots(kernel, values, slot, index.at_least(total, add(wanted, 1)))
    loop = Loop((), BOOL, scope, count, (), (), (), None)
    inner = flatten_ragged_scatters([replace(launch, kernel=flat)])
    return [*outer.steps, HostLoop(loop, (*body.steps, *inner))]


def _capacity(kernel: Kernel, rows: list[Var], var: Var) -> Expr:
    """The elements of the largest operand that the rows and their ranges step through."""

    def spanned(load: Load) -> Expr:
        sizes = zip(source_of(load).shape, load.index, strict=True)
        steps = ((n, [polynomials.stride(i, x) for x in (*rows, var)]) for n, i in sizes)
        return product(n for n, own in steps if {*own} - {None, ZERO})

    sizes = map(spanned, loads(*kernel.roots))
    return functools.reduce(index.maximum, sizes, product(row.extent for row in rows))


def _over_slots(kernel: Kernel, values: dict[Expr, Expr], slot: Expr, exists: Expr) -> Kernel:
    [old], others = kernel.stores, [axis for axis in kernel.axes if axis not in values]
    value, mask, *rest = substitute([old.value, old.mask, *old.index, *others], values)
    position, axes = rest[: len(old.index)], rest[len(old.index) :]
    serial = [new for axis, new in zip(others, axes, strict=True) if axis in kernel.sequential]
    store = Store(old.target, (*position,), value, build.all_of([mask, exists]), old.combine)
    return over((slot, *axes), store, serial=(slot, *serial))
