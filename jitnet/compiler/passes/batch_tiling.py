"""A pass that takes a large batch through a run of kernels one item at a time.

What they hand to each other then stays in the cache, and needs room for only one item.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.attention import has_free_layout
from jitnet.compiler.analysis.loops import row_axes
from jitnet.compiler.ir.expr import TRUE, Expr, Load, Source, Var, loads
from jitnet.compiler.ir.graph import Loop, Node, Scope, source_of, static_shape
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Shrunk, Step, Steps, launches
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import CostModel


def tile_batch(steps: Steps, results: Collection[Node], cost_model: CostModel) -> Steps:
    """`steps`, with a loop over the batch around each run that gains by it."""

    def spills(node: Node) -> bool:
        return cost_model.exceeds_llc(_bytes(node, 1), _bytes(node, 0))

    if not any(map(spills, _written([launch.kernel for launch in launches(steps)]))):
        return steps
    uses = Counter([*results, *(node for x in launches(steps) for node in _touched(x.kernel))])
    sliced: list[Step] = []
    for run in _runs(steps):
        kernels = [step.kernel for step in run if isinstance(step, Launch)]
        within = Counter(node for kernel in kernels for node in _touched(kernel))
        inner = [node for node in _written(kernels) if within[node] == uses[node]]
        if len(run) > 1 and any(map(spills, inner)):
            sliced.append(_repeated(list(launches(run)), inner))
        else:
            sliced += run
    return sliced


def _written(kernels: Sequence[Kernel]) -> list[Node]:
    targets = (store.target for kernel in kernels for store in kernel.stores)
    return [node for node in dict.fromkeys(targets) if isinstance(node, Node)]


def _touched(kernel: Kernel) -> set[Source]:
    return {*_written([kernel]), *(load.source for load in loads(*kernel.roots))}


def _bytes(node: Node, first_axis: int) -> int:
    return estimate(*node.shape[first_axis:]) * int(node.dtype.itemsize)


def _runs(steps: Steps) -> Iterator[list[Step]]:
    """`steps` in groups. Within a group, an item needs nothing of another's."""
    run: list[Step] = []
    written: set[Source] = set()
    length = None
    for step in steps:
        item = _item(step.kernel) if isinstance(step, Launch) else None
        reads = loads(*step.kernel.roots) if item and isinstance(step, Launch) else []
        is_apart = all(load.index[0] is item for load in reads if load.source in written)
        if not (item and item.extent is length and is_apart):
            yield run
            run, written, length = [], set(), item and item.extent
        run.append(step)
        written.update(_written([step.kernel]) if item and isinstance(step, Launch) else ())
    yield run


def _item(kernel: Kernel) -> Var | None:
    """The axis that numbers the items, unless reading the weights for each would cost too much."""
    [item, *_] = *kernel.stores[0].index, None
    if not isinstance(item, Var) or item not in kernel.axes or kernel.sequential:
        return None
    if row_axes(kernel) == [item]:  # it would be left with a single task
        return None
    for store, node in ((store, store.target) for store in kernel.stores):
        is_plain = has_free_layout(node) and store.mask is TRUE and not store.combine
        if not (isinstance(node, Node) and is_plain and node.scope is None):
            return None
        if store.index[:1] != (item,) or node.shape[0] is not item.extent:
            return None
        if static_shape(node.shape[1:]) is None:  # an item may turn out to be tiny
            return None
    reads = loads(*kernel.roots)
    own = {*_written([kernel]), *(source_of(x) for x in reads if item in x.free)}
    shared = {source_of(load) for load in reads} - own
    weights = sum(_bytes(node, 0) for node in shared)
    return item if weights <= max(sum(_bytes(node, 1) for node in own), 1 << 16) else None


def _repeated(run: Sequence[Launch], inner: Sequence[Node]) -> HostLoop:
    count = inner[0].shape[0]
    body = Scope(index.variable(count), exact=True, parent=None)
    small: dict[Source, Node] = {
        node: Shrunk(node.shape[1:], node.dtype, origin=node.origin, scope=body) for node in inner
    }

    def shrunk(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and old.source in small:
            return build.load(small[old.source], tuple(args[1:-1]), args[-1])
        return rebuild(old, args)

    def for_one(launch: Launch) -> Launch:
        kernel = launch.kernel
        item = kernel.stores[0].index[0]
        kernel = kernel.with_roots(rewrite(kernel.roots, shrunk, done={item: body.counter}))
        stores = (
            replace(s, target=small[s.target], index=s.index[1:]) if s.target in small else s
            for s in kernel.stores
        )
        axes = tuple(axis for axis in kernel.axes if axis is not item)
        return replace(launch, kernel=replace(kernel, axes=axes, stores=tuple(stores)))

    loop = Loop((), count.dtype, body, count, carried=(), initial=(), yields=(), condition=None)
    return HostLoop(loop, tuple(map(for_one, run)))
