"""What the layout rewrites share: the strides chosen so far, and the type of their results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jitnet.compiler.analysis.loops import stride_hint
from jitnet.compiler.ir.expr import Expr, Load, Source, Var, loads
from jitnet.compiler.ir.graph import Node, source_of
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import CostModel


class Piece(NamedTuple):
    """One of the kernels that a rewrite puts in place of another."""

    kernel: Kernel
    reason: str | None = None
    """For `explain`. By default it keeps that of the kernel it replaces."""
    condition: Node | None = None
    """An int64 flag, without which it is skipped."""
    resume_at: Rewrite | None = None
    """The first of the remaining rewrites that applies to it. By default they all do."""


Rewrite: TypeAlias = Callable[[Kernel, "Layouts"], list[Piece] | None]
"""Returns the kernels that replace one, in order, or None to keep it."""


class Layouts:
    """The strides of each node. One that is read before it has any is row-major."""

    def __init__(self, cost_model: CostModel, is_inference: bool = False) -> None:
        self.cost_model, self.is_inference = cost_model, is_inference
        self.strides: dict[Source, tuple[Expr, ...]] = {}

    def set_row_major(self, nodes: Iterable[Node]) -> None:
        """Fixes the strides of `nodes`."""
        self.strides.update({node: index.strides(node.shape) for node in nodes})

    def offset(self, source: Source, position: Sequence[Expr]) -> Expr:
        """The flat offset of an element."""
        assert isinstance(source, Node)
        if source not in self.strides:
            self.set_row_major([source])
        return index.offset(position, self.strides[source])

    def distances(self, source: Source, position: Sequence[Expr]) -> dict[Expr, float]:
        """Estimates the stride of an access along each variable, in elements."""
        self.offset(source, position)
        distances: dict[Expr, float] = {}
        for i, stride in zip(position, self.strides[source], strict=True):
            for var in i.free:
                steps = stride_hint(i, var)
                distance = estimate(stride) * (1.5 if math.isinf(steps) else steps)
                distances[var] = distances.get(var, 0) + distance
        return distances

    def memory_order(self, axes: Sequence[Var], *roots: Expr) -> tuple[Var, ...]:
        """Sorts `axes` by the strides of the load under `roots` that uses most of them."""

        def priority(load: Load) -> tuple[int, bool]:
            node = source_of(load)
            is_permuted = node in self.strides and self.strides[node] != index.strides(node.shape)
            return len(load.free.intersection(axes)), is_permuted

        read = [load for load in loads(*roots) if not load.source.constant] or loads(*roots)
        leader = max(read, key=priority, default=None)
        return by_distance(axes, self.distances(leader.source, leader.index) if leader else {})


def by_distance(axes: Sequence[Var], distances: dict[Expr, float]) -> tuple[Var, ...]:
    """Sorts `axes` by decreasing stride, and then by length. Those without one stay in place."""
    known = (axis for axis in axes if axis in distances)
    ranked = iter(sorted(known, key=lambda axis: (-distances[axis], estimate(axis.extent))))
    return tuple(next(ranked) if axis in distances else axis for axis in axes)
