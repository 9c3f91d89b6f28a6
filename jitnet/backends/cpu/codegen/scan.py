"""Where a scan keeps its states: in registers, or in a buffer that may be folded.

Storage folding keeps only the last two steps of a private state, which then stay in cache:

    for t, i: h[t, i] = f(h[t - 1, i])    ->    for t, i: h[t % 2, i] = f(h[(t + 1) % 2, i])

One step would not do, since another state may read it after it is written.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.recurrence import carried_values
from jitnet.compiler.ir.expr import ONE, ZERO, Expr, Load, Var, const, loads
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_CHEAP_STEP = 12  # simple operations, which the latency of a scan's step hides


def in_registers(kernel: Kernel) -> dict[Expr, Store]:
    """The states to carry in registers, with the steps as the innermost loop; perhaps none.

    That suits a scan whose states are all private, and a cheap one along the contiguous axis.
    """
    carried = carried_values(kernel)
    if all(store.is_private for store in carried.values()):
        return carried
    [along], parts = kernel.sequential, loops.subexpressions(kernel.roots)
    is_cheap = sum(vectorize.cost(x, None) for x in parts if x.reads) <= _CHEAP_STEP
    strides = {polynomials.stride(store.index[0], along) for store in carried.values()}
    return carried if is_cheap and kernel.axes[-1] is along and strides == {ONE} else {}


@contextmanager
def carrying(emitter: CpuEmitter, along: Var, carried: dict[Expr, Store]) -> Iterator[None]:
    """Opens a scan's loop, with its states in registers."""
    function = emitter.function

    def named(stem: str, value: Expr, state: Expr) -> str:
        text, lanes = emitter.value(value), function.lanes(state.free)
        return function.assign(stem, f"tile({text}, 1, {lanes.width})" if lanes else text)

    initial = zip(carried, substitute(carried, {along: ZERO}), strict=True)
    states = {x: named("state", first, x) for x, first in initial}
    with emitter.over(along, "i"):
        function.blocks[-1].values.update(states.items())
        updates = [named("v", store.value, x) for x, store in carried.items()]
        yield
        function.line(f"{', '.join(states.values())} = {', '.join(updates)}")


def fold_storage(kernel: Kernel) -> Kernel:
    """Folds the private states of a scan whose steps are not its innermost loop."""
    for number, store in enumerate(kernel.stores):
        if store.is_private and kernel.sequential != kernel.axes[-1:]:
            kernel = _folded(kernel, number)
    return kernel


def _folded(kernel: Kernel, number: int) -> Kernel:
    [along], store = kernel.sequential, kernel.stores[number]
    if (stride := polynomials.stride(store.index[0], along)) is None:
        return kernel

    def slot(step: Expr) -> tuple[Expr]:
        return (add(store.index[0], mul(sub(index.mod(step, const(2)), along), stride)),)

    reads = (load for load in loads(*kernel.roots) if load.source == store.target)
    done: dict[Expr, Expr] = {x: Load(x.source, slot(add(along, 1)), x.mask) for x in reads}
    kernel = kernel.with_roots(rewrite(kernel.roots, done=done))
    stores = [*kernel.stores]
    stores[number] = replace(stores[number], index=slot(along))
    return replace(kernel, stores=tuple(stores))
