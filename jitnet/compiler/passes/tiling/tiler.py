"""Builds the host loop that runs a region's launches on one block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.ir.expr import ZERO, Expr, Load, Reduce, Var, const, variables
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Kernel, Launch, Shrunk, Step, Store
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.passes.tiling import masks
from jitnet.compiler.passes.tiling.loops import BlockLoop, Subrange
from jitnet.compiler.passes.tiling.regions import Axis, Region
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, divide, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

_PARTIAL = "it is one block's partial result"


def reductions_over(kernel: Kernel, loops: set[Var]) -> list[Reduce]:
    return [x for x in inner_loops(kernel) if isinstance(x, Reduce) and loops & {*x.over}]


def _is_whole_kernel(reduction: Reduce, kernel: Kernel) -> bool:
    """Whether `kernel` only stores `reduction`, so that its result can be the accumulator."""
    plain = Store(kernel.stores[0].target, kernel.stores[0].index, reduction)
    return kernel.stores == (plain,) and reduction.free == {*kernel.axes}


class Tiler:
    """Builds the loop over the blocks of one region."""

    def __init__(
        self,
        region: Region,
        rows: Axis,
        block: Expr,
        window: masks.Window | None = None,
        *,
        is_reversed: bool = False,
    ) -> None:
        self._rows, self._block, self._window = rows, block, window
        self._length = length = next(iter(rows.loops[region.inside[0]])).extent
        blocks = index.floordiv(add(length, block, -1), block)
        self._loop = loop = BlockLoop(blocks, region.inside[0].origins)
        self._number = sub(blocks, add(loop.counter, 1)) if is_reversed else loop.counter
        self._start, self._count = mul(self._number, block), index.minimum(block, length)
        if not (divide(length, block)[1] is ZERO or self._count is length):
            left = sub(length, self._start)
            self._count = loop.size(index.minimum(block, left), self._count)
        self._ranges = [(rows, Subrange(self._count, lambda i: add(self._start, i)))]
        if window:
            self._ranges.append((window.columns, window.select(loop, self._ranges[0][1])))
        self._small = {node: self._shrunk(node) for node in region.private}
        self._before: list[Launch] = []
        self._after: list[Launch] = []

    def _shrunk(self, node: Node) -> Node:
        extents = {axis.positions.get(node): part.extent for axis, part in self._ranges}
        shape = tuple(extents.get(n, size) for n, size in enumerate(node.shape))
        return Shrunk(shape, node.dtype, origin=node.origin, scope=self._loop.scope)

    def _small_row(self, node: Node, position: Expr) -> Expr:
        """The row of a shrunk buffer that holds the row `position` of `node`."""
        is_reversed = node in self._rows.reversed
        return sub(sub(self._length, add(position, 1)) if is_reversed else position, self._start)

    def add(self, launches: Iterable[Launch]) -> Tiler:
        """Appends each of `launches`, restricted to the block."""
        for launch in launches:
            if self._rows.is_axis_of(launch):
                self._prefill(launch)
                self._loop.add(replace(launch, kernel=self._restricted(launch, launch.kernel)))
            else:
                self._accumulate(launch, reductions_over(launch.kernel, self._rows.loops[launch]))
        return self

    def finish(self) -> list[Step]:
        """The loop, with what must precede and follow it."""
        return [*self._before, self._loop.finish(), *self._after]

    def _prefill(self, launch: Launch) -> None:
        """Fills the results whose masked blocks `launch` no longer writes."""
        for store in launch.kernel.stores:
            fill = self._window and self._window.fills.get(store.target)
            if fill and isinstance(store.target, Node) and store.target not in self._small:
                axes = tuple(map(index.variable, store.target.shape))
                self._before.append(
                    replace(launch, kernel=over(axes, Store(store.target, axes, fill)))
                )

    def _accumulate(self, launch: Launch, reductions: Sequence[Reduce]) -> None:
        """Adds each block's partial result to an accumulator. The epilogue follows the loop."""
        kernel, done = launch.kernel, dict[Expr, Expr]()
        for reduction in reductions:
            axes, op, dtype = variables(reduction), reduction.op, reduction.dtype
            if _is_whole_kernel(reduction, kernel):
                total = kernel.stores[0]
            else:
                total = Store(Node(tuple(x.extent for x in axes), dtype), (*axes,), reduction)
                done[reduction] = build.load(total.target, total.index)
            zero = replace(total, value=const(identity(op, dtype), dtype))
            self._before.append(replace(launch, kernel=over(axes, zero)))
            block = self._restricted(launch, over(axes, total))
            partial = Temporary(tuple(axis.extent for axis in block.axes), dtype)
            computing = over(block.axes, Store(partial, block.axes, block.stores[0].value))
            adding = replace(block.stores[0], value=build.load(partial, block.axes), combine=op)
            computing = replace(computing, precision=kernel.precision)
            self._loop.add(replace(launch, kernel=computing, reason=_PARTIAL))
            self._loop.add(replace(launch, kernel=over(block.axes, adding)))
        if done:
            epilogue = kernel.with_roots(rewrite(kernel.roots, done=done))
            self._after.append(replace(launch, kernel=replace(epilogue, precision=None)))

    def _restricted(self, launch: Launch, kernel: Kernel) -> Kernel:
        """`kernel` within the block, and with the shrunk buffers."""
        local: dict[Expr, Expr] = {}
        values: dict[Expr, Expr] = {}
        for axis, part in self._ranges:
            for var in sorted(axis.loops[launch], key=lambda var: var.serial):
                local[var] = index.variable(part.extent)
                values[var] = part.position(local[var])
                if (launch, var) in axis.reversed:
                    values[var] = sub(add(self._length, local[var]), add(self._start, self._count))
        columns = self._window.columns.positions if self._window else {}

        def position(node: Node, old: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, ...]:
            small, row = list(new), self._rows.positions[node]
            small[row] = self._small_row(node, new[row])
            if node in columns:
                small[columns[node]] = local[old[columns[node]]]
            return tuple(small)

        def change(old: Expr, args: list[Expr]) -> Expr:
            match old:
                case Load(Node() as node, at) if node in self._small:
                    return build.load(self._small[node], position(node, at, args[:-1]), args[-1])
                case Reduce(op, loops):
                    return build.reduce(op, map(local.get, loops, args), args[-1])
            return rebuild(old, args)

        new = kernel.with_roots(
            rewrite(kernel.roots, change, enter=lambda x: not x.is_size, done=values)
        )
        stores = (
            replace(store, target=self._small[node], index=position(node, old.index, store.index))
            if isinstance(node := store.target, Node) and node in self._small
            else store
            for old, store in zip(kernel.stores, new.stores, strict=True)
        )
        axes, sequential = (
            tuple(x for axis in own if isinstance(x := local.get(axis, axis), Var))
            for own in (new.axes, new.sequential)
        )
        return replace(new, axes=axes, sequential=sequential, stores=tuple(stores))
