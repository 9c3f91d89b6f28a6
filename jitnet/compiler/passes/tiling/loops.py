"""Builds a host loop whose kernels have run-time sizes, and hands those sizes to the kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.ir.dtypes import BOOL, INT64
from jitnet.compiler.ir.expr import ZERO, Expr, RuntimeSize, walk
from jitnet.compiler.ir.graph import Loop, Node, Origin, Scope
from jitnet.compiler.ir.kernel import Buffer, HostLoop, Launch, Step, Steps
from jitnet.compiler.passes.launch_builder import LaunchBuilder
from jitnet.compiler.symbolic import index


class Subrange(NamedTuple):
    """The part of an axis that one iteration of a host loop covers."""

    extent: Expr
    position: Callable[[Expr], Expr]
    """Maps an index within the part to one along the whole axis."""


class BlockLoop(LaunchBuilder):
    """Collects the body of a host loop."""

    def __init__(self, count: Expr | Node, origins: tuple[Origin, ...]) -> None:
        super().__init__(origins, "it selects the rows or columns of a block")
        self._count = count
        self.counter = index.variable(count) if isinstance(count, Expr) else ZERO
        self.scope = Scope(self.counter, exact=True, parent=None)
        self._sizes: dict[RuntimeSize, Node] = {}

    def size(self, value: Expr, bound: Expr, hint: Expr | None = None) -> Expr:
        """A size for the rest of the iteration. `value` must lie between one and `bound`."""
        size = RuntimeSize(len(self._sizes), 1, bound, hint or bound)
        self._sizes[size] = self.stored((), value)
        return size

    def finish(self) -> HostLoop:
        """The loop."""
        loop = Loop((), BOOL, self.scope, self._count, (), (), (), None)
        return HostLoop(loop, tuple(self.steps), self._sizes)


def bind_runtime_sizes(steps: Steps, known: Mapping[RuntimeSize, Node] | None = None) -> Steps:
    """Gives each flat kernel the buffers that hold its run-time sizes, as further operands."""
    bound: list[Step] = []
    for step in steps:
        if isinstance(step, HostLoop):
            inner = bind_runtime_sizes(step.steps, {**(known or {}), **step.sizes})
            bound.append(replace(step, steps=tuple(inner)))
        else:
            bound.append(_with_sizes(step, known) if known else step)
    return bound


def _with_sizes(launch: Launch, known: Mapping[RuntimeSize, Node]) -> Launch:
    kernel, first = launch.kernel, len(launch.operands)
    sizes = [x for x in walk([*kernel.axes, *kernel.roots]) if isinstance(x, RuntimeSize)]
    buffers = tuple((size, Buffer(number, INT64)) for number, size in enumerate(sizes, first))
    operands = (*launch.operands, *(known[size] for size in sizes))
    return replace(launch, kernel=replace(kernel, runtime_sizes=buffers), operands=operands)
