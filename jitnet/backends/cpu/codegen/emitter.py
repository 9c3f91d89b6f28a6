"""The writer for the CPU: a task's share of a loop, tiles of rows, and reductions across lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jitnet.backends.codegen.emitter import Emitter
from jitnet.backends.codegen.source import Lanes
from jitnet.backends.codegen.vectorization import has_uniform_bounds
from jitnet.backends.cpu.codegen import vectorize as lanes
from jitnet.backends.cpu.codegen.tasks import Axis, Grid
from jitnet.backends.cpu.codegen.vectorize import TURN, turns
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.ir.expr import ONE, TRUE, Expr, Load, Reduce, Source, Var
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic import index, intervals
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.shape_env import estimate


class TaskWriter(Emitter):
    """Writes the function that runs one task of a kernel."""

    def __init__(self, kernel: Kernel, roots: Sequence[Expr], target: Target) -> None:
        super().__init__(kernel)
        self.expect(roots)
        self._target = target
        if "fma" in target.missing:
            self.multiply_add = "muladd"
        self._shared: dict[int, tuple[str, Axis]] = {}
        self._consecutive: Var | None = None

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
                numbers = f"row_iota({name}, {rows})"
            elif intervals.nonnegative(last := add(var.extent, -rows)):
                numbers = f"row_iota(minimum({name}, {self.value(last)}), {rows})"
            else:
                numbers = f"minimum(row_iota({name}, {rows}), {stop} - 1)"
            if var.extent is not ONE:
                block.values[var] = self.function.assign("rows", numbers)
            block.bound.add(var)
            block.rows[var] = rows
            self._consecutive = var if numbers.startswith("row_iota") else None
            yield
            self._consecutive = None

    def scratch(self, buffer: Buffer, stem: str, length: Expr) -> str:
        """Gives `buffer` scratch memory, in which the last vector of a panel is whole."""
        self.padded.add(buffer)
        return self.pointers.setdefault(buffer, self.function.temporary(stem, buffer.dtype, length))

    def panel(self, buffer: Buffer, stem: str, length: Expr, first: str) -> None:
        """`scratch`, set back so that the lane `first` lies at its start."""
        scratch = self.scratch(buffer, "scratch", length)
        self.pointers[buffer] = self.function.assign(stem, f"at({scratch}, -{first})")

    def grid(self, work: Expr) -> Grid:
        """The grid of tasks, for a kernel of `work` simple operations."""
        return Grid(tuple(self._shared[rank][1] for rank in sorted(self._shared)), work)

    def text(self) -> str:
        """The whole function."""
        fastest_first = (self._shared[rank][0] for rank in sorted(self._shared, reverse=True))
        bounds = (f"{name}_{end}" for name in fastest_first for end in ("start", "stop"))
        return self.function.text(f'{name}: "bound {n}"' for n, name in enumerate(bounds))

    def _access(self, verb: str, buffer: Source, offset: Expr, lanes: Lanes | None) -> str:
        var = self._consecutive
        if var is None or lanes is None or min(self.function.rows(offset.free), lanes.width) < TURN:
            return verb
        return (
            f"{verb}_transposed" if turns([Load(buffer, (offset,), TRUE)], lanes.var, var) else verb
        )

    def _reduce(self, total: Reduce, own: int = 1) -> str:
        function, last = self.function, total.over[-1]
        scalar = function.lanes(total.free) is None and function.rows(total.free) == 1
        if scalar and _is_worth_lanes(total.body, last):
            own = lanes.width([total.body], last, self._target, 4)
        return super()._reduce(total, own)


def _is_worth_lanes(body: Expr, var: Var) -> bool:
    if (var.extent.is_size and estimate(var.extent) < 4) or not has_uniform_bounds([body], var):
        return False
    return lanes.cheapest([body], [var, None]) is var
