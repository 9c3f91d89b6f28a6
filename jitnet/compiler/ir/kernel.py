"""The kernel IR: loop nests, their launches, and the order in which those run.

A kernel has two forms. From fusion until layout it loads and stores graph `Node`s, with one index
for each axis. After layout it is *flat*: it takes `Buffer` parameters, each indexed by one offset,
and its launch names the node behind each.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import TRUE, Expr, RuntimeSize, Source, Var
from jitnet.compiler.ir.graph import GetResult, Loop, Node, Origin, Precision, Shape


@dataclass(frozen=True)
class Buffer:
    """A flat kernel's parameter. `serial` is its position among the launch's operands."""

    serial: int
    dtype: DType
    constant: bool = False
    is_reduced_range: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Shrunk(Node):
    """Replaces a `Compute` node's buffer by a smaller one: in 16 bits, or for one block."""


@dataclass(frozen=True)
class Store:
    """Writes `value` at `index` where `mask` holds, merged with the old value by `combine`."""

    target: Source
    index: tuple[Expr, ...]
    value: Expr
    mask: Expr = TRUE
    combine: str | None = None
    is_private: bool = False
    """Whether only the next step of a scan loads it, so that it need not reach memory."""


class Pattern:
    """A structure that `analysis` has matched: a `Contraction`, `Gemvs` or a `BackToBackGemm`."""


@dataclass(frozen=True)
class Kernel:
    """A loop nest: `stores` at every value of `axes`, which are listed outermost first."""

    axes: tuple[Var, ...]
    stores: tuple[Store, ...]
    sequential: tuple[Var, ...] = ()
    """The serial loops among the axes. The others may run in parallel."""
    sorts: bool = False
    """If set, it stores the argsort of the values along the sequential axis."""
    counters: tuple[Var, ...] = ()
    """The counters of the enclosing host loops that a flat kernel reads."""
    runtime_sizes: tuple[tuple[RuntimeSize, Buffer], ...] = ()
    """The buffer from which a flat kernel loads each of its run-time sizes."""
    precision: Precision = None
    """What the float32 operands of its GEMMs may be rounded to."""
    is_flash: bool = False
    """Whether fusion has inlined attention's weights, so that their scores are never stored."""
    is_fallback: bool = False
    """Whether it seldom runs, so that its constants are not worth prepacking."""
    pattern: Pattern | None = field(default=None, compare=False)
    """The GEMM or attention that it computes, once that has been matched."""
    tiles: object = field(default=None, compare=False)
    """The backend's tile configuration for `pattern`; None if it is to run as plain loops."""

    @property
    def roots(self) -> list[Expr]:
        """Every expression of the stores, and then the ragged axes."""
        return [*(x for s in self.stores for x in (s.value, s.mask, *s.index)), *self.ragged]

    @property
    def ragged(self) -> list[Var]:
        """The axes whose extents depend on data or on other axes. All of those are sequential."""
        return [axis for axis in self.sequential if not axis.extent.is_size]

    def with_roots(self, roots: Sequence[Expr]) -> Kernel:
        """The kernel with new `roots`, and without the records that described the old ones."""
        new = iter(roots)
        stores = [
            replace(s, value=next(new), mask=next(new), index=tuple(next(new) for _ in s.index))
            for s in self.stores
        ]
        kernel = replace(self, stores=tuple(stores), pattern=None, tiles=None)
        if ragged := dict(zip(self.ragged, new, strict=True)):
            axes, sequential = (
                tuple(x for axis in old if isinstance(x := ragged.get(axis, axis), Var))
                for old in (self.axes, self.sequential)
            )
            return replace(kernel, axes=axes, sequential=sequential)
        return kernel


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel."""

    kernel: Kernel
    origins: tuple[Origin, ...]
    """The ops that it computes, for messages and profiles."""
    reason: str
    """Why the result is materialized and not inlined, for `explain`."""
    operands: tuple[Node, ...] = ()
    """The node behind each `Buffer` of a flat kernel."""
    counters: tuple[Var, ...] = ()
    """The host loop's counter behind each of the kernel's first ones."""
    parameters: tuple[int, ...] = field(default=(), kw_only=True)
    """The values of its other counters, by which several launches share one kernel."""
    is_concurrent: bool = False
    """Whether it is in the dependency level of the launch before it, and may overlap that."""


@dataclass(frozen=True, eq=False)
class HostLoop:
    """A loop around launches. After each iteration, the carried and yielded buffers swap."""

    loop: Loop
    steps: tuple[Step, ...]
    sizes: Mapping[RuntimeSize, Node] = field(default_factory=dict)
    """The scalar that holds each run-time size of the body."""


class Commit(Loop):
    """The point from which a plan that overwrites its inputs can no longer fail, or be stopped.

    It is a loop of no iterations. If the run fails before it, the body undoes the writes so far.
    """


Step: TypeAlias = Launch | HostLoop
Steps: TypeAlias = Sequence[Step]


@dataclass(frozen=True)
class Graph:
    """A canonical graph. An output is a row-major node, with the shape that the caller sees."""

    inputs: tuple[Node, ...]
    outputs: tuple[tuple[Node, Shape], ...]
    is_inference: bool = field(default=False, kw_only=True)
    """Whether it is known that no gradient will be taken of it."""
    donations: Mapping[int, int] = field(default_factory=dict, compare=False)
    """By position: each output that may be computed in an input's memory, with that input."""
    recycled: tuple[int, ...] = field(default=(), kw_only=True)
    """By position: the outputs that may get memory which a run that fails must leave as it was."""
    is_atomic: bool = True
    """Whether a run that fails must leave the donated inputs as they were."""


def storage(node: Node) -> Node:
    """The node whose memory holds `node`: a loop's result stays in its loop-carried buffer."""
    if isinstance(node, GetResult) and isinstance(node.producer, Loop):
        return node.producer.carried[node.position]
    return node


def launches(steps: Steps) -> Iterator[Launch]:
    """The launches among `steps`, including those inside loops."""
    for step in steps:
        if isinstance(step, HostLoop):
            yield from launches(step.steps)
        else:
            yield step


def map_kernels(transform: Callable[[Kernel], Kernel], steps: Steps) -> Steps:
    """Applies `transform` to every launch's kernel, calling it once for equal kernels."""
    transform = functools.cache(transform)

    def mapped(step: Step) -> Step:
        if isinstance(step, HostLoop):
            return replace(step, steps=tuple(map(mapped, step.steps)))
        kernel = transform(step.kernel)
        return step if kernel is step.kernel else replace(step, kernel=kernel)

    return list(map(mapped, steps))
