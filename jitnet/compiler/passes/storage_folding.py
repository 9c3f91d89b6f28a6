"""Storage folding: a scan's state that no other kernel reads keeps only its last two steps.

    for t, i: h[t, i] = f(h[t - 1, i])    ->    for t, i: h[t % 2, i] = f(h[(t + 1) % 2, i])

Those stay in cache. One step would not do, since another state may read it after it is written.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from jitnet.compiler.ir.expr import Expr, Load, const, loads
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Step, Steps, Store, launches
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite


def fold_storage(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Folds the private states of each flat scan whose steps are not its innermost loop."""
    uses = Counter([*outputs, *(node for launch in launches(steps) for node in launch.operands)])

    def folded(step: Step) -> Step:
        if isinstance(step, HostLoop):
            uses.update(step.loop.sources)
            return replace(step, steps=tuple(map(folded, step.steps)))
        kernel = step.kernel
        if len(kernel.sequential) == 1 and kernel.sequential != kernel.axes[-1:]:
            for number, store in enumerate(step.kernel.stores):
                if uses[step.operands[store.target.serial]] == 1 and not store.combine:
                    kernel = _folded(kernel, number)
        return step if kernel is step.kernel else replace(step, kernel=kernel)

    return list(map(folded, steps))


def _folded(kernel: Kernel, number: int) -> Kernel:
    [along], store = kernel.sequential, kernel.stores[number]
    stride = polynomials.stride(store.index[0], along)
    reads = [load for load in loads(*kernel.roots) if load.source == store.target]
    if stride is None or any(load.index != (sub(store.index[0], stride),) for load in reads):
        return kernel

    def slot(step: Expr) -> tuple[Expr]:
        return (add(store.index[0], mul(sub(index.mod(step, const(2)), along), stride)),)

    done: dict[Expr, Expr] = {x: Load(x.source, slot(add(along, 1)), x.mask) for x in reads}
    kernel = kernel.with_roots(rewrite(kernel.roots, done=done))
    stores: list[Store] = [*kernel.stores]
    stores[number] = replace(stores[number], index=slot(along))
    return replace(kernel, stores=tuple(stores))
