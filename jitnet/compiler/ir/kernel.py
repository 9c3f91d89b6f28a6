"""What the compiler hands to the runtime: kernels, and the order in which they run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import TRUE, Expr, Source, Var
from jitnet.compiler.ir.graph import Loop, Node, Origin, Precision, Shape


@dataclass(frozen=True)
class Buffer:
    """A kernel's parameter: flat memory, indexed by one offset."""

    serial: int
    dtype: DType
    constant: bool = False
    is_reduced_range: bool = False


@dataclass(frozen=True)
class Store:
    """Writes `value` at `index` where `mask` holds, merged with what is there by `combine`."""

    target: Source
    index: tuple[Expr, ...]
    value: Expr
    mask: Expr = TRUE
    combine: str | None = None


@dataclass(frozen=True)
class Kernel:
    """`stores`, at every value of `axes`, which are listed outermost first."""

    axes: tuple[Var, ...]
    stores: tuple[Store, ...]
    sequential: tuple[Var, ...] = ()
    """The axes that must run in sequence. The others are independent."""
    sorts: bool = False
    """If set, each line along the ordered axis stores the positions that sort its values."""
    counters: tuple[Var, ...] = ()
    """The counters of the plan's loops that this kernel reads."""
    precision: Precision = None
    attends: bool = False
    """Whether fusion has written the weights of attention into it, to be run in blocks."""
    is_fallback: bool = False
    """Whether it seldom runs, so that its constants are not worth packing ahead of time."""

    @property
    def roots(self) -> list[Expr]:
        """Every expression of the stores."""
        return [expr for s in self.stores for expr in (s.value, s.mask, *s.index)]

    def with_roots(self, roots: Sequence[Expr]) -> Kernel:
        """The kernel with other expressions, listed as `roots` lists them."""
        new = iter(roots)
        stores = [
            replace(s, value=next(new), mask=next(new), index=tuple(next(new) for _ in s.index))
            for s in self.stores
        ]
        return replace(self, stores=tuple(stores))


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a kernel."""

    kernel: Kernel
    origins: tuple[Origin, ...]
    reason: str
    """Why the result is stored, and not computed where it is read."""
    operands: tuple[Node, ...] = ()
    """The node behind each buffer. Until layout is done, the kernel reads nodes directly."""
    counters: tuple[Var, ...] = ()
    """The loop counter behind each of the kernel's."""
    condition: Node | None = None
    """An int64 flag, without which the launch is skipped. Layout turns it into a `HostLoop`."""


@dataclass(frozen=True, eq=False)
class HostLoop:
    """The steps of a loop's body. After each round, carried and following buffers swap."""

    loop: Loop
    steps: tuple[Step, ...]


Step: TypeAlias = Launch | HostLoop


@dataclass(frozen=True)
class Graph:
    """From inputs to outputs. An output is a row-major node, under a shape of its size."""

    inputs: tuple[Node, ...]
    outputs: tuple[tuple[Node, Shape], ...]


def launches(steps: Sequence[Step]) -> Iterator[Launch]:
    """The launches among `steps`, with those inside loops."""
    for step in steps:
        if isinstance(step, HostLoop):
            yield from launches(step.steps)
        else:
            yield step
