"""Runs the layout rewrites on each launch in turn, and alpha-renames the flat kernels.

A kernel loops in the memory order of what it reads, and lays out its result in that same order; a
GEMM puts N innermost. So a convolution's result is channels-last, and all that follows it stays so,
without any op knowing. Inputs, outputs and loop-carried values are row-major.

    for c, h: y[c, h] = exp(x[c, h])    with x channels-last
    ->  for i: x1[i] = exp(x0[i])       operands (x, y), and y is channels-last too

Layers repeat, so the result is memoized by the canonical kernel and its operands' shapes, dtypes
and strides.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.analysis.attention import (
    Attention,
    BackToBackGemm,
    has_free_layout,
    match_back_to_back,
)
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.dump import dump
from jitnet.compiler.ir.expr import Var, const, loads, variables
from jitnet.compiler.ir.graph import GetResult, Loop, Node, Scope, Temporary, source_of
from jitnet.compiler.ir.kernel import Graph, HostLoop, Kernel, Launch, Step, Steps, Store, storage
from jitnet.compiler.passes.layout.channels import place_channels
from jitnet.compiler.passes.layout.flatten import assign_target_strides
from jitnet.compiler.passes.layout.strides import Layouts, Piece, Rewrite
from jitnet.compiler.passes.winograd.rewrite import WEIGHT_TRANSFORMS
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.renaming import Renaming
from jitnet.compiler.target import CostModel


def assign_layouts(
    steps: Steps, graph: Graph, cost_model: CostModel, rewrites: Sequence[Rewrite]
) -> Steps:
    """Returns `steps` with flat, canonical kernels."""
    layouts = Layouts(cost_model, graph.is_inference)
    layouts.set_row_major(node for node, _ in graph.outputs)
    return list(_Driver(layouts, rewrites).lower_steps(steps))


class _Flat(NamedTuple):
    piece: Piece
    operands: tuple[Node, ...]
    counters: tuple[Var, ...]


class _Driver:
    def __init__(self, layouts: Layouts, rewrites: Sequence[Rewrite]) -> None:
        self._layouts, self._rewrites = layouts, rewrites
        self._memo: dict[Hashable, tuple[list[Node], list[_Flat]]] = {}

    def lower_steps(self, steps: Steps) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, HostLoop):
                self._layouts.set_row_major([*step.loop.carried, *step.loop.yields])
            elif (gemms := match_back_to_back(step.kernel)) and not isinstance(gemms, Attention):
                self._put_features_last(gemms)
            elif step.kernel.sequential:
                self._follow_scan(step.kernel)
        place_channels([x.kernel for x in steps if isinstance(x, Launch)], self._layouts)
        for step, following in itertools.zip_longest(steps, steps[1:]):
            if isinstance(step, HostLoop):
                yield replace(step, steps=tuple(self.lower_steps(step.steps)))
                continue
            if isinstance(following, Launch):
                self._follow_scatter(step.kernel, following.kernel)
            for piece, operands, counters in self._memoized(step.kernel):
                reason = piece.reason or step.reason
                launch = Launch(piece.kernel, step.origins, reason, operands, counters)
                yield _conditional(launch, piece.condition) if piece.condition else launch

    def _follow_scatter(self, fill: Kernel, scatter: Kernel) -> None:
        """Lays out the target of a scatter into zeros in the memory order of its updates."""
        store = scatter.stores[0]
        if store.target is fill.stores[0].target and store.combine and not loads(*fill.roots):
            order = self._layouts.memory_order(scatter.axes, store.value)
            assign_target_strides(store, order, self._layouts)

    def _follow_scan(self, kernel: Kernel) -> None:
        """Lays out a scan's operands in its own loop order, so that each step is a vector."""
        written = {store.target for store in kernel.stores}
        read = loads(*kernel.roots)
        if kernel.axes[-1] in kernel.sequential or written.isdisjoint(x.source for x in read):
            return
        for load in (x for x in read if x.free >= {*kernel.axes} and has_free_layout(x.source)):
            assign_target_strides(Store(load.source, load.index, load), kernel.axes, self._layouts)

    def _put_features_last(self, gemms: BackToBackGemm) -> None:
        """Keeps each query and key contiguous, since the flash backward pass copies them whole."""
        for gemm in gemms.inner:
            for load in loads(gemm.reduction):
                node, is_feature = source_of(load), [gemm.k[-1] in i.free for i in load.index]
                if has_free_layout(node) and any(is_feature) and not is_feature[-1]:
                    order = sorted(range(len(is_feature)), key=is_feature.__getitem__)
                    self._layouts.strides.setdefault(node, index.strides(node.shape, order))

    def _rewritten(self, piece: Piece, start: int = 0) -> Iterator[_Flat]:
        """Depth first, so that each piece sees the strides that those before it have chosen."""
        for number, rewrite in enumerate(self._rewrites[start:], start + 1):
            if parts := rewrite(piece.kernel, self._layouts):
                dump(f"assign_layouts: {rewrite.__name__}", [part.kernel for part in parts])
                for kernel, reason, condition, resume_at in parts:
                    part = Piece(kernel, reason or piece.reason, condition or piece.condition)
                    following = self._rewrites.index(resume_at) if resume_at else number
                    yield from self._rewritten(part, following)
                return
        kernel = piece.kernel
        free = {var for root in kernel.roots for var in variables(root)}.difference(kernel.axes)
        counters = tuple(sorted(free, key=lambda var: var.serial))
        kernel = (names := Renaming()).kernel(replace(kernel, counters=counters))
        operands = tuple(storage(node) for node in names.buffers if isinstance(node, Node))
        yield _Flat(piece._replace(kernel=kernel), operands, counters)

    def _memoized(self, kernel: Kernel) -> list[_Flat]:
        canonical, strides = (names := Renaming()).kernel(kernel), self._layouts.strides
        nodes = [node for node in names.buffers if isinstance(node, Node)]
        if any(isinstance(node, GetResult) for node in nodes):  # it may alias another node
            return list(self._rewritten(Piece(kernel)))
        key = canonical, *((node.shape, node.dtype, strides.get(node)) for node in nodes)
        if key in self._memo:
            return self._reused(*self._memo[key], nodes)
        found = list(self._rewritten(Piece(kernel)))
        added = {node for x in found for node in x.operands} - {*nodes, *WEIGHT_TRANSFORMS.values()}
        # Counters, and constants derived from this layer's own, cannot serve another layer.
        if not any(x.counters for x in found) and not any(node.constant for node in added):
            self._memo[key] = nodes, found
        return found

    def _reused(self, earlier: list[Node], found: list[_Flat], nodes: list[Node]) -> list[_Flat]:
        """`found` with `nodes` in place of the `earlier` ones, and with fresh temporaries."""
        new, strides = dict(zip(earlier, nodes, strict=True)), self._layouts.strides
        strides |= {new[old]: strides[old] for old in earlier if old in strides}
        for node in (node for x in found for node in x.operands):
            new.setdefault(node, node if node.constant else Temporary(node.shape, node.dtype))
        return [
            _Flat(
                x._replace(condition=x.condition and new[x.condition]),
                tuple(map(new.__getitem__, operands)),
                (),
            )
            for x, operands, _ in found
        ]


def _conditional(launch: Launch, condition: Node) -> HostLoop:
    """A loop of zero iterations or one."""
    body = Scope(index.variable(const(1)), exact=False, parent=None)
    return HostLoop(Loop((), BOOL, body, condition, (), (), (), None), (launch,))
