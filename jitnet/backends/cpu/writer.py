"""The writer for the CPU: a task's share of a loop, reductions across lanes, rows in scratch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jitnet.backends.cpu import lanes
from jitnet.backends.cpu.grids import Axis, Grid
from jitnet.backends.cpu.targets import Target
from jitnet.backends.writing.spans import can_span
from jitnet.backends.writing.writer import Writer
from jitnet.compiler import index, ranges
from jitnet.compiler.ir import ONE, TRUE, Const, Expr, Load, Reduce, Var, const, serials
from jitnet.compiler.polynomials import add, mul
from jitnet.compiler.program import Buffer, Kernel, Store
from jitnet.compiler.rewriting import substitute
from jitnet.compiler.sizes import estimate


class TaskWriter(Writer):
    """Writes the function that runs one task of a kernel."""

    def __init__(self, kernel: Kernel, roots: Sequence[Expr], target: Target) -> None:
        super().__init__(kernel)
        self.expect(roots)
        self.kept: dict[Expr, Var] = {}
        """Costly values that several loops over one variable need. The first keeps them."""
        self.each_step: Callable[[], None] = lambda: None
        """Adds to the innermost loop of a reduction."""
        self.strands = 1
        """The sums that take the terms of a contraction in turn."""
        self._target = target
        self._rows: dict[Expr, Load] = {}
        self._shared: dict[int, tuple[str, Axis]] = {}

    def share(self, name: str, axis: Axis, rank: int) -> tuple[str, str]:
        """The parameters for a task's stretch of `axis`. Tasks run through low ranks slowest."""
        self._shared[rank] = name, axis
        return f"{name}_start", f"{name}_stop"

    @contextmanager
    def over(self, var: Var, stem: str, width: int = 1, rank: int | None = None) -> Iterator[str]:
        """A loop with a new name. Given a `rank`, it runs over the task's share of `var`."""
        name = self.function.fresh(stem)
        bounds = None if rank is None else self.share(name, Axis(var.extent, width), rank)
        with self.loop(var, name, width, bounds):
            yield name

    @contextmanager
    def down(
        self, var: Var, name: str, rows: int, bounds: tuple[str, str] | None = None
    ) -> Iterator[None]:
        """A loop that takes `var` down the `rows` of a tile.

        A last, short tile works out some rows a second time, so it needs no code of its own.
        """
        start, stop = bounds or ("0", self.operand(var.extent))
        with self.function.block(f"for {name} in range({start}, {stop}, {rows})") as block:
            if index.is_multiple(var.extent, rows):
                numbers = f"down({name}, {rows})"
            elif ranges.nonnegative(last := add(var.extent, -rows)):
                numbers = f"down(minimum({name}, {self.value(last)}), {rows})"
            else:
                numbers = f"minimum(down({name}, {rows}), {stop} - 1)"
            if var.extent is not ONE:
                block.values[var] = self.function.assign("rows", numbers)
            block.bound.add(var)
            block.rows[var] = rows
            yield

    def scratch(self, buffer: Buffer, stem: str, length: Expr) -> str:
        """Gives `buffer` scratch memory, in which the last vector of a panel is whole."""
        self.padded.add(buffer)
        return self.pointers.setdefault(buffer, self.function.temporary(stem, buffer.dtype, length))

    def panel(self, buffer: Buffer, stem: str, length: Expr, first: str) -> None:
        """`scratch`, set back so that the lane `first` lies at its start."""
        scratch = self.scratch(buffer, "scratch", length)
        self.pointers[buffer] = self.function.assign(stem, f"at({scratch}, -{first})")

    def side_by_side(self, totals: Sequence[Reduce]) -> None:
        """Writes sums with the same loops as one nest, whose innermost loop is unrolled."""
        function, (*outer, last) = self.function, totals[0].over
        sums = [function.assign("total", self._nothing(total, 1)) for total in totals]
        bodies = [total.body for total in totals]
        terms = [substitute(bodies, {last: const(step)}) for step in range(estimate(last.extent))]
        self.expect([term for step in terms for term in step])
        with ExitStack() as nest:
            for var in outer:
                nest.enter_context(self.over(var, "k"))
            for step in terms:
                for total, term, into in zip(totals, step, sums, strict=True):
                    self._step(Reduce(total.op, total.over, term), into)
        function.blocks[-1].values.update(zip(totals, sums, strict=True))

    def grid(self, work: Expr) -> Grid:
        """The grid of tasks, for a kernel of `work` simple operations."""
        return Grid(tuple(self._shared[rank][1] for rank in sorted(self._shared)), work)

    def text(self) -> str:
        """The whole function."""
        fastest_first = (self._shared[rank][0] for rank in sorted(self._shared, reverse=True))
        bounds = (f"{name}_{end}" for name in fastest_first for end in ("start", "stop"))
        return self.function.text(f'{name}: "bound {n}"' for n, name in enumerate(bounds))

    def _unwritten(self, expr: Expr) -> Iterable[Expr]:
        return () if expr in self._rows else super()._unwritten(expr)

    def _write(self, expr: Expr) -> str:
        if expr in self._rows:
            return super()._write(self._rows[expr])
        return self._keep(expr, self.kept[expr]) if expr in self.kept else super()._write(expr)

    def _keep(self, expr: Expr, var: Var) -> str:
        function, row = self.function, Buffer(-1 - len(self.pointers), expr.dtype)
        name = function.blocks[-1].values[expr] = function.assign("v", super()._write(expr))
        self.pointers[row] = function.temporary("row", expr.dtype, var.extent)
        self.store(Store(row, (var,), expr))
        self._rows[expr] = Load(row, (var,), TRUE)
        return name

    def _reduce(self, total: Reduce, own: int = 1) -> str:
        function, last = self.function, total.over[-1]
        scalar = function.lanes(total.free) is None and function.rows(total.free) == 1
        if scalar and _is_worth_lanes(total.body, last):
            own = lanes.width([total.body], last, self._target, 4)
        is_short = isinstance(last.extent, Const) and last.extent.value < self.chunks[1]
        if (
            self.strands > 1
            and total.over == (last,)
            and is_short
            and index.is_multiple(last.extent, self.strands)
        ):
            return self._in_strands(total)
        return super()._reduce(total, own)

    def _in_strands(self, total: Reduce) -> str:
        function, count, [var] = self.function, self.strands, total.over
        sums = [function.assign("total", self._nothing(total, 1)) for _ in range(count)]
        turn = Var(next(serials), index.quotient(var.extent, const(count)))
        with self.over(turn, "k"):
            for number, into in enumerate(sums):
                self.expect(term := substitute([total.body], {var: add(mul(turn, count), number)}))
                self._step(Reduce(total.op, (turn,), *term), into)
        return function.assign("total", " + ".join(sums))

    def _step(self, total: Reduce, into: str) -> None:
        super()._step(total, into)
        self.each_step()


def _is_worth_lanes(body: Expr, var: Var) -> bool:
    if (var.extent.is_size and estimate(var.extent) < 4) or not can_span([body], var):
        return False
    return lanes.cheapest([body], [var, None]) is var
