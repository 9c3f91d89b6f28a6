"""Batch tiling: loops a run of kernels over a large batch, one sample at a time.

    t[n, i] = f(x[n, i]); y[n, i] = g(t[n, i])    ->    for n: t[i] = f(x[n, i]); y[n, i] = g(t[i])

Intermediates then stay in cache. It is safe where no kernel reads another sample's intermediates.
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


def tile_batch(steps: Steps, outputs: Collection[Node], cost_model: CostModel) -> Steps:
    """`steps`, with a loop over the batch around each run that gains by it."""

    def exceeds_llc(node: Node) -> bool:
        return cost_model.exceeds_llc(_bytes(node, 1), _bytes(node, 0))

    if not any(map(exceeds_llc, _written([launch.kernel for launch in launches(steps)]))):
        return steps
    uses = Counter([*outputs, *(node for x in launches(steps) for node in _touched(x.kernel))])
    tiled: list[Step] = []
    for run in _runs(steps):
        kernels = [step.kernel for step in run if isinstance(step, Launch)]
        within = Counter(node for kernel in kernels for node in _touched(kernel))
        inner = [node for node in _written(kernels) if within[node] == uses[node]]
        if len(run) > 1 and any(map(exceeds_llc, inner)):
            tiled.append(_batch_loop(list(launches(run)), inner))
        else:
            tiled += run
    return tiled


def _written(kernels: Sequence[Kernel]) -> list[Node]:
    targets = (store.target for kernel in kernels for store in kernel.stores)
    return [node for node in dict.fromkeys(targets) if isinstance(node, Node)]


def _touched(kernel: Kernel) -> set[Source]:
    return {*_written([kernel]), *(load.source for load in loads(*kernel.roots))}


def _bytes(node: Node, first_axis: int) -> int:
    return estimate(*node.shape[first_axis:]) * int(node.dtype.itemsize)


def _runs(steps: Steps) -> Iterator[list[Step]]:
    """Groups `steps` into runs within which the samples are independent."""
    run: list[Step] = []
    written: set[Source] = set()
    length = None
    for step in steps:
        sample = _batch_axis(step.kernel) if isinstance(step, Launch) else None
        reads = loads(*step.kernel.roots) if sample and isinstance(step, Launch) else []
        is_apart = all(load.index[0] is sample for load in reads if load.source in written)
        if not (sample and sample.extent is length and is_apart):
            yield run
            run, written, length = [], set(), sample and sample.extent
        run.append(step)
        written.update(_written([step.kernel]) if sample and isinstance(step, Launch) else ())
    yield run


def _batch_axis(kernel: Kernel) -> Var | None:
    """The kernel's batch axis, unless reloading the weights for each sample costs too much."""
    [sample, *_] = *kernel.stores[0].index, None
    if not isinstance(sample, Var) or sample not in kernel.axes or kernel.sequential:
        return None
    if row_axes(kernel) == [sample]:  # it would be left with a single task
        return None
    for store, node in ((store, store.target) for store in kernel.stores):
        is_plain = has_free_layout(node) and store.mask is TRUE and not store.combine
        if not (isinstance(node, Node) and is_plain and node.scope is None):
            return None
        if store.index[:1] != (sample,) or node.shape[0] is not sample.extent:
            return None
        if static_shape(node.shape[1:]) is None:  # a sample may turn out to be tiny
            return None
    reads = loads(*kernel.roots)
    own = {*_written([kernel]), *(source_of(x) for x in reads if sample in x.free)}
    shared = {source_of(load) for load in reads} - own
    weights = sum(_bytes(node, 0) for node in shared)
    return sample if weights <= max(sum(_bytes(node, 1) for node in own), 1 << 16) else None


def _batch_loop(run: Sequence[Launch], inner: Sequence[Node]) -> HostLoop:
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
        sample = kernel.stores[0].index[0]
        kernel = kernel.with_roots(rewrite(kernel.roots, shrunk, done={sample: body.counter}))
        stores = (
            replace(s, target=small[s.target], index=s.index[1:]) if s.target in small else s
            for s in kernel.stores
        )
        axes = tuple(axis for axis in kernel.axes if axis is not sample)
        return replace(launch, kernel=replace(kernel, axes=axes, stores=tuple(stores)))

    loop = Loop((), count.dtype, body, count, carried=(), initial=(), yields=(), condition=None)
    return HostLoop(loop, tuple(map(for_one, run)))
