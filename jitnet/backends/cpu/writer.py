"""The writer for the CPU: a task's share of a loop, reductions across lanes, rows in scratch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from jitnet.backends.cpu import lanes
from jitnet.backends.cpu.grids import Axis, Grid
from jitnet.backends.cpu.targets import Target
from jitnet.backends.writing.spans import can_span
from jitnet.backends.writing.writer import Writer
from jitnet.compiler.ir import TRUE, Expr, Load, Reduce, Var
from jitnet.compiler.program import Buffer, Kernel, Store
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
        return super()._reduce(total, own)

    def _step(self, total: Reduce, into: str) -> None:
        super()._step(total, into)
        self.each_step()


def _is_worth_lanes(body: Expr, var: Var) -> bool:
    if (var.extent.is_size and estimate(var.extent) < 4) or not can_span([body], var):
        return False
    return lanes.costs([body], var) <= lanes.costs([body], None)
