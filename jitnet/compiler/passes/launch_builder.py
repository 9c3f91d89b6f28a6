"""Collects the launches that a pass puts in place of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Expr, Var
from jitnet.compiler.ir.graph import Node, Origin, Temporary
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.renaming import Renaming


def over(axes: Sequence[Expr], *stores: Store, serial: Sequence[Expr] = ()) -> Kernel:
    """A kernel over the variables among `axes`."""
    loops = tuple(axis for axis in axes if isinstance(axis, Var))
    return Kernel(loops, stores, tuple(axis for axis in loops if axis in serial))


def row_major(axes: Sequence[Var]) -> tuple[Expr]:
    """The flat index of a buffer that has an element for each value of `axes`."""
    return (index.offset(axes, index.strides([axis.extent for axis in axes])),)


def flat_launch(launch: Launch, kernel: Kernel, *added: Node) -> Launch:
    """`launch` with another flat kernel, whose buffers are its operands and then `added`."""
    kernel, nodes = (names := Renaming()).kernel(kernel), (*launch.operands, *added)
    return replace(launch, kernel=kernel, operands=tuple(nodes[x.serial] for x in names.buffers))


def expand_launches(expand: Callable[[Launch], Steps | None], steps: Steps) -> list[Step]:
    """Replaces each launch by what `expand` makes of it, if anything, inside loops too."""
    found: list[Step] = []
    for step in steps:
        if isinstance(step, HostLoop):
            found.append(replace(step, steps=tuple(expand_launches(expand, step.steps))))
        else:
            found += expand(step) or [step]
    return found


class LaunchBuilder:
    """Its launches share their `origins`, and the `reason` that `explain` gives."""

    def __init__(self, origins: tuple[Origin, ...], reason: str) -> None:
        self.origins, self._reason = origins, reason
        self.steps: list[Step] = []

    def add(self, step: Step | Kernel) -> None:
        """Appends a step."""
        is_kernel = isinstance(step, Kernel)
        self.steps.append(Launch(step, self.origins, self._reason) if is_kernel else step)  # type: ignore[arg-type]

    def stored(self, axes: Sequence[Expr], value: Expr) -> Node:
        """A new buffer that holds `value` over `axes`."""
        node = Temporary(tuple(map(build.extent, axes)), value.dtype)
        self.add(over(axes, Store(node, tuple(axes), value)))
        return node

    def argsorted(self, axes: Sequence[Expr], key: Expr) -> Node:
        """A new buffer that holds the stable argsort of `key` along the last of `axes`."""
        node = Temporary(tuple(map(build.extent, axes)), INT64)
        if isinstance(axes[-1], Var):
            self.add(replace(over(axes, Store(node, (*axes,), key), serial=axes[-1:]), sorts=True))
        else:
            self.add(over(axes, Store(node, tuple(axes), axes[-1])))
        return node
