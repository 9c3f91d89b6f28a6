"""Builds a host loop whose kernels have run-time sizes, and hands those sizes to the kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.ir.dtypes import BOOL, INT64
from jitnet.compiler.ir.expr import ZERO, Expr, RuntimeSize, Var, walk
from jitnet.compiler.ir.graph import Loop, Node, Origin, Scope, Temporary
from jitnet.compiler.ir.kernel import Buffer, HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.symbolic import build, index


class Subrange(NamedTuple):
    """The part of an axis that one iteration of a host loop covers."""

    extent: Expr
    position: Callable[[Expr], Expr]
    """Maps an index within the part to one along the whole axis."""


def over(axes: Sequence[Expr], *stores: Store) -> Kernel:
    """A parallel kernel."""
    return Kernel(tuple(axis for axis in axes if isinstance(axis, Var)), stores)


class BlockLoop:
    """Collects the body of a host loop."""

    def __init__(self, count: Expr | Node, origins: tuple[Origin, ...]) -> None:
        self._count, self._origins = count, origins
        self.counter = index.variable(count) if isinstance(count, Expr) else ZERO
        self.scope = Scope(self.counter, exact=True, parent=None)
        self._steps: list[Step] = []
        self._sizes: dict[RuntimeSize, Node] = {}

    def add(self, step: Step) -> None:
        """Appends a step to the body."""
        self._steps.append(step)

    def stored(self, axes: Sequence[Expr], value: Expr, *, sorts: bool = False) -> Node:
        """Appends a launch that stores `value` over `axes`, or its argsort, in a new buffer."""
        node = Temporary(tuple(map(build.extent, axes)), value.dtype)
        kernel = over(axes, Store(node, tuple(axes), value))
        kernel = replace(kernel, sequential=kernel.axes, sorts=True) if sorts else kernel
        self.add(Launch(kernel, self._origins, "it selects the rows or columns of a block"))
        return node

    def size(self, value: Expr, bound: Expr, hint: Expr | None = None) -> Expr:
        """A size for the rest of the iteration. `value` must lie between one and `bound`."""
        size = RuntimeSize(len(self._sizes), 1, bound, hint or bound)
        self._sizes[size] = self.stored((), value)
        return size

    def finish(self) -> HostLoop:
        """The loop."""
        loop = Loop((), BOOL, self.scope, self._count, (), (), (), None)
        return HostLoop(loop, tuple(self._steps), self._sizes)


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
