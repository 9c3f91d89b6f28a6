"""The CPU emitter: loops over a task's bounds, register tiles, and vectorized reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jitnet.backends.codegen.emitter import Emitter
from jitnet.backends.codegen.source import Lanes
from jitnet.backends.codegen.vectorization import has_uniform_bounds
from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.tasks import Axis, Grid
from jitnet.backends.cpu.codegen.vectorize import SQUARE, can_transpose
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.ir.expr import ONE, TRUE, Expr, Load, Reduce, Source, Var
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic import index, intervals
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.shape_env import estimate


class CpuEmitter(Emitter):
    """Emits the function that runs one task of a kernel."""

    def __init__(self, kernel: Kernel, roots: Sequence[Expr], target: Target) -> None:
        super().__init__(kernel)
        self.expect(roots)
        self._target = target
        if "fma" in target.missing:
            self.multiply_add = "muladd"
        self._grid_axes: dict[int, tuple[str, Axis]] = {}
        self._consecutive: Var | None = None  # the row variable, unless its rows are clamped

    def task_bounds(self, name: str, axis: Axis, rank: int) -> tuple[str, str]:
        """Adds `axis` to the task grid, where rank 0 is slowest, and returns its bounds' names."""
        self._grid_axes[rank] = name, axis
        return f"{name}_start", f"{name}_stop"

    @contextmanager
    def over(self, var: Var, stem: str, width: int = 1, rank: int | None = None) -> Iterator[str]:
        """Opens a loop with a new name. With a `rank`, it covers only the task's range of `var`."""
        name = self.function.fresh(stem)
        bounds = None if rank is None else self.task_bounds(name, Axis(var.extent, width), rank)
        with self.loop(var, name, width, bounds):
            yield name

    @contextmanager
    def row_loop(
        self, var: Var, name: str, rows: int, bounds: tuple[str, str] | None = None
    ) -> Iterator[None]:
        """Opens a loop that maps `rows` values of `var` at a time to the rows of a tile.

        A partial last tile recomputes some rows, so no remainder loop is needed.
        """
        start, stop = bounds or ("0", self.operand(var.extent))
        with self.function.block(f"for {name} in range({start}, {stop}, {rows})") as block:
            self._consecutive = var
            if index.is_multiple(var.extent, rows):
                numbers = f"row_iota({name}, {rows})"
            elif intervals.nonnegative(last := add(var.extent, -rows)):
                numbers = f"row_iota(minimum({name}, {self.value(last)}), {rows})"
            else:
                numbers, self._consecutive = f"minimum(row_iota({name}, {rows}), {stop} - 1)", None
            if var.extent is not ONE:
                block.values[var] = self.function.assign("rows", numbers)
            block.bound.add(var)
            block.rows[var] = rows
            yield
            self._consecutive = None

    def scratch(self, buffer: Buffer, stem: str, length: Expr) -> str:
        """Allocates `buffer` in scratch memory, padded to whole vectors."""
        self.padded.add(buffer)
        return self.pointers.setdefault(buffer, self.function.temporary(stem, buffer.dtype, length))

    def panel(self, buffer: Buffer, stem: str, length: Expr, first: str) -> None:
        """Like `scratch`, with the pointer offset so that index `first` is the buffer's start."""
        scratch = self.scratch(buffer, "scratch", length)
        self.pointers[buffer] = self.function.assign(stem, f"at({scratch}, -{first})")

    def grid(self, work: Expr) -> Grid:
        """The task grid, for a kernel of `work` simple operations."""
        return Grid(tuple(self._grid_axes[rank][1] for rank in sorted(self._grid_axes)), work)

    def text(self) -> str:
        """The kernel's source."""
        fastest_first = (self._grid_axes[rank][0] for rank in sorted(self._grid_axes, reverse=True))
        bounds = (f"{name}_{end}" for name in fastest_first for end in ("start", "stop"))
        return self.function.text(f'{name}: "bound {n}"' for n, name in enumerate(bounds))

    def _access(self, verb: str, buffer: Source, offset: Expr, lanes: Lanes | None) -> str:
        var, rows = self._consecutive, self.function.rows(offset.free)
        if var is None or lanes is None or min(rows, lanes.width) < SQUARE:
            return verb
        return verb + "_transposed" * can_transpose([Load(buffer, (offset,), TRUE)], lanes.var, var)

    def _reduce(self, reduction: Reduce, own: int = 1) -> str:
        function, last = self.function, reduction.over[-1]
        scalar = function.lanes(reduction.free) is None and function.rows(reduction.free) == 1
        if scalar and _is_worth_lanes(reduction.body, last):
            own = vectorize.width([reduction.body], last, self._target, 4)
        return super()._reduce(reduction, own)


def _is_worth_lanes(body: Expr, var: Var) -> bool:
    if (var.extent.is_size and estimate(var.extent) < 4) or not has_uniform_bounds([body], var):
        return False
    return vectorize.cheapest([body], [var, None]) is var
