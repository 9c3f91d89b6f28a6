"""Marks the states of a scan that only its own next step reads.

A backend keeps those in registers, or else folds their storage so that they stay in cache.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from jitnet.compiler.analysis.loops import carried_states
from jitnet.compiler.ir.expr import FALSE, ZERO, Source, loads
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Steps
from jitnet.compiler.passes.launch_builder import expand_launches
from jitnet.compiler.symbolic.rewriting import substitute


def mark_private_states(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Sets `is_private` on the stores of flat scans."""
    shared = {*outputs, *_shared(steps)}

    def marked(launch: Launch) -> Steps | None:
        kernel = launch.kernel
        if not (private := {x for x in _own(kernel) if launch.operands[x.serial] not in shared}):
            return None
        stores = tuple(replace(x, is_private=x.target in private) for x in kernel.stores)
        return [replace(launch, kernel=replace(kernel, stores=stores))]

    return expand_launches(marked, steps)


def _own(kernel: Kernel) -> set[Source]:
    """The buffers that a scan stores, and from which it loads only what it has just stored."""
    if not (carried := carried_states(kernel)):
        return set()
    masks = substitute((load.mask for load in carried), {kernel.sequential[0]: ZERO})
    own = {load for load, first in zip(carried, masks, strict=True) if first is FALSE}
    others = {load.source for load in loads(*kernel.roots) if load not in own}
    return {store.target for store in kernel.stores} - others


def _shared(steps: Steps) -> Iterator[Node]:
    for step in steps:
        if isinstance(step, HostLoop):
            yield from (*step.loop.sources, *_shared(step.steps))
        else:
            own = {buffer.serial for buffer in _own(step.kernel)}
            yield from (node for n, node in enumerate(step.operands) if n not in own)
