"""Builds the launches that a pass puts in place of others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Expr, Load, Var
from jitnet.compiler.ir.graph import Node, Origin, Temporary
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.renaming import Renaming
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite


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


class Inlining:
    """Binds a flat launch's buffers to its operands, so that its kernel can merge with others.

    Its variables become fresh ones, except for those that are given `values`.
    """

    def __init__(self, launch: Launch, values: Mapping[Expr, Expr] | None = None) -> None:
        self._launch, self._done = launch, dict(values or {})

    def exprs(self, roots: Iterable[Expr]) -> list[Expr]:
        return rewrite(roots, self._bind, enter=lambda x: not x.is_size, done=self._done)

    def kernel(self) -> Kernel:
        kernel, operands = self._launch.kernel, self._launch.operands
        stores = kernel.with_roots(self.exprs(kernel.roots)).stores
        stores = tuple(replace(x, target=operands[x.target.serial]) for x in stores)
        axes = tuple(x for x in self.exprs(kernel.axes) if isinstance(x, Var))
        return replace(kernel, axes=axes, stores=stores)

    def _bind(self, old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load):
            return Load(self._launch.operands[old.source.serial], tuple(args[:-1]), args[-1])
        return index.variable(old.extent) if isinstance(old, Var) else rebuild(old, args)


def outlined(launch: Launch, kernel: Kernel, names: Renaming) -> Launch:
    """The inverse of `Inlining`: `launch` with `kernel`, whose nodes become its operands."""
    kernel = names.kernel(kernel)
    operands = tuple(x for x in names.buffers if isinstance(x, Node))
    return replace(launch, kernel=kernel, operands=operands)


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
