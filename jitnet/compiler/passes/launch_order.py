"""Launch order: runs each kernel that writes only outputs right after its last dependency.

    g1 = ...; g2 = ...; w1 -= g1; w2 -= g2    ->    g1 = ...; w1 -= g1; g2 = ...; w2 -= g2

Outputs are allocated from the start, so this frees its inputs sooner, and reads them from cache.
In a loop, the same holds for the values that it stacks.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from jitnet.compiler.ir.expr import Source, loads
from jitnet.compiler.ir.graph import Node, ScanOutput
from jitnet.compiler.ir.kernel import HostLoop, Launch, Steps


def hoist_output_kernels(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Reorders `steps`. Nothing moves ahead of a loop."""
    steps = [
        replace(x, steps=tuple(hoist_output_kernels(x.steps, ()))) if isinstance(x, HostLoop) else x
        for x in steps
    ]
    order: list[tuple[int, int]] = []
    written: dict[Source, int] = {}
    barrier = -1
    for position, step in enumerate(steps):
        slot = position
        if isinstance(step, Launch):
            targets = [store.target for store in step.kernel.stores]
            needs = [*targets, *(load.source for load in loads(*step.kernel.roots))]
            if all(target in outputs or isinstance(target, ScanOutput) for target in targets):
                latest = max([-1, *(written.get(source, -1) for source in needs)])
                slot = position if latest < 0 else max(barrier, latest)
            written.update(dict.fromkeys(targets, slot))
        else:
            barrier = position
        order.append((slot, position))
    return [steps[position] for _, position in sorted(order)]
