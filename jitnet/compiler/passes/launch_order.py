"""Running the kernels that only write results as early as they can."""

from __future__ import annotations

from collections.abc import Collection

from jitnet.compiler.ir.expr import Source, loads
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Launch, Steps


def hoist_output_kernels(steps: Steps, results: Collection[Node]) -> Steps:
    """`steps` with each kernel that writes only `results` moved up behind the last that it needs.

    Results have their memory from the start, so this frees what such a kernel reads sooner, and
    reads it while it is still in cache: an optimizer's update follows its gradient.
    """
    places: list[tuple[int, int]] = []
    written: dict[Source, int] = {}
    barrier = -1  # a loop writes much, so nothing moves ahead of one
    for position, step in enumerate(steps):
        place = position
        if isinstance(step, Launch):
            targets = [store.target for store in step.kernel.stores]
            needs = [*targets, *(load.source for load in loads(*step.kernel.roots))]
            if all(target in results for target in targets):
                latest = max([-1, *(written.get(source, -1) for source in needs)])
                place = position if latest < 0 else max(barrier, latest)
            written.update(dict.fromkeys(targets, place))
        else:
            barrier = position
        places.append((place, position))
    return [steps[position] for _, position in sorted(places)]
