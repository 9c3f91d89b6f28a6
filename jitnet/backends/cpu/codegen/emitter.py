"""The CPU emitter: loops over a task's bounds, register tiles, and vectorized reductions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from jitnet.backends.cancellation import INTERRUPTED
from jitnet.backends.codegen.emitter import Emitter
from jitnet.backends.codegen.source import Infix, Lanes
from jitnet.backends.codegen.vectorization import has_uniform_bounds
from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.tasks import Axis, Grid
from jitnet.backends.cpu.codegen.vectorize import SQUARE, can_transpose
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.ir.dtypes import BOOL, FLOAT32
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Apply, Expr, Load, Reduce, Source, Var, const
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import upper_bound
from jitnet.compiler.symbolic.value_ranges import value_range


class CpuEmitter(Emitter):
    """Emits the function that runs one task of a kernel."""

    def __init__(self, kernel: Kernel, roots: Sequence[Expr], target: Target) -> None:
        super().__init__(kernel)
        self.expect(roots)
        self._target, self._counters = target, kernel.counters
        if "fma" in target.missing:
            self.multiply_add = "muladd"
        self._grid_axes: dict[int, tuple[str, Axis]] = {}
        self._consecutive: Var | None = None  # the row variable, unless its rows are clamped
        self._first_lanes: dict[tuple[Var, str], Expr] = {}
        self.siblings: dict[Reduce, list[Reduce]] = {}
        """The reductions that share a loop with each."""

    def task_bounds(self, name: str, axis: Axis, rank: int) -> tuple[str, str]:
        """Adds `axis` to the task grid, where rank 0 is slowest, and returns its bounds' names."""
        self._grid_axes[rank] = name, axis
        bounds = f"{name}_start", f"{name}_stop"
        if self.is_runtime(axis.length):
            self._fit_to_runtime_size(bounds, axis)
        return bounds

    def _fit_to_runtime_size(self, bounds: tuple[str, str], axis: Axis) -> None:
        """The tasks partition the axis's bound. This shrinks them alike, to keep the balance."""
        function, length, step = self.function, self.value(axis.length), axis.step
        steps = index.ceildiv(axis.length, step)
        actual, most = self.value(steps), self.value(upper_bound(steps))
        with function.within(0):
            for end in bounds:
                scaled = f"udiv(udiv({end} + {step - 1}, {step}) * {actual}, {most}) * {step}"
                function.line(f"{end} = minimum({end if axis.footprint else scaled}, {length})")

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

    def _interruptible(self, condition: str) -> str:
        errors = self.function.errors
        errors.setdefault(INTERRUPTED, len(errors) + 1)
        return f"{condition} & is_clear(error)"

    def _pending(self, expr: Expr) -> Iterable[Expr]:
        return () if _as_range_test(expr) else super()._pending(expr)

    def _operation(self, expr: Apply) -> str:
        if test := _as_range_test(expr):
            value, length, others = test
            text = f"u64({self.value(value)}) < u64({self.value(length)})"
            return Infix(text if others is TRUE else f"{self.operand(others)} & ({text})")
        return super()._operation(expr)

    def _access(self, verb: str, buffer: Source, offset: Expr, lanes: Lanes | None) -> str:
        var, rows = self._consecutive, self.function.rows(offset.free)
        if var is None or lanes is None or min(rows, lanes.width) < SQUARE:
            return verb
        return verb + "_transposed" * can_transpose([Load(buffer, (offset,), TRUE)], lanes.var, var)

    def _reduce(self, reduction: Reduce, own: int = 1) -> str:
        function, last = self.function, reduction.over[-1]
        group = self.siblings.get(reduction, [reduction])
        bodies = [sibling.body for sibling in group]
        scalar = function.lanes(reduction.free) is None and function.rows(reduction.free) == 1
        if scalar and _is_worth_lanes(bodies, last, self._counters):
            own = vectorize.width(bodies, last, self._target, 4 if len(group) <= 2 else 2)
        results = self._reduce_together(group, own)
        function.blocks[-1].values.update(results.items())
        return results[reduction]

    def _load(self, load: Load) -> str:
        function, [offset] = self.function, load.index
        lanes = function.lanes(load.free)
        if lanes and (text := self._lookup(load, lanes)):
            return text
        is_plain = not load.mask.reads and function.rows(load.free) == 1 and not offset.reads
        if (
            lanes
            and is_plain
            and function.lanes(load.mask.free)
            and (text := self._masked(load, lanes))
        ):
            return text
        if lanes is None or not is_plain or self.lane_stride(offset, lanes) is not None:
            return super()._load(load)
        var, width, pointer = lanes.var, lanes.width, self.pointer(load.source)
        is_whole = load.mask is TRUE and not lanes.remaining
        if is_whole and (shuffle := vectorize.lane_shuffle(offset, var, width)):
            start = self.value(self._in_lane(offset, lanes, 0))
            return f"load_shuffled({pointer}, {start}, {', '.join(map(str, shuffle))})"
        pieces = vectorize.pieces(load.args, var)
        if pieces is None or not vectorize.is_mostly_contiguous(offset, var):
            return self._nearby(load, lanes) or super()._load(load)
        (first, last), *selectors = (
            [self._in_lane(x, lanes, lane) for lane in (0, width - 1)] for x in (offset, *pieces)
        )
        tests = (
            Apply("eq", (*ends,), BOOL) for ends in ((add(first, width - 1), last), *selectors)
        )
        is_contiguous = self.operand(build.all_of([*tests, self._in_lane(load.mask, lanes, 0)]))
        if lanes.remaining:
            is_contiguous += f" & ({lanes.remaining} >= {width})"
        scattered = f"{self.value(offset)}, {self._active(load.mask, lanes)}"
        return f"load_or_gather({pointer}, {self.value(first)}, {is_contiguous}, {scattered})"

    def _masked(self, load: Load, lanes: Lanes) -> str | None:
        """A load with a stride of 0, -1 or 2 and a mask for each lane, without a gather."""
        step, pointer = self.lane_stride(load.index[0], lanes), self.pointer(load.source)
        if step not in (ZERO, const(-1), const(2)) or load.dtype.itemsize < 4:
            return None
        first, mask = (
            self.value(self._in_lane(load.index[0], lanes, 0)),
            self._active(load.mask, lanes),
        )
        return f"load_where({pointer}, {first}, {mask}, {self.value(step)})"

    def _nearby(self, load: Load, lanes: Lanes) -> str | None:
        """A load that upsamples a row, as a permutation of the register that spans it."""
        [offset], is_register = load.index, lanes.width == self._permuted_lanes()
        if not (
            is_register and load.dtype == FLOAT32 and vectorize.is_upsampling(offset, lanes.var)
        ):
            return None
        terms = polynomials.terms(offset).items()
        column = polynomials.from_terms(
            {m: k for m, k in terms if any(lanes.var in x.free for x in m)}
        )
        own = build.all_of(x for x in build.conjuncts(load.mask) if self.function.lanes(x.free))
        row = f"at({self.pointer(load.source)}, {self.value(sub(offset, column))})"
        masks = (self._active(mask, lanes) for mask in (own, load.mask))
        return f"gather_nearby({row}, {self.value(column)}, {', '.join(masks)})"

    def _permuted_lanes(self) -> int:
        """The float32s in a register, if the target can permute them by indices; else zero."""
        lanes = self._target.lanes(4)
        return lanes * self._target.has({8: "avx2", 16: "avx512bw"}.get(lanes, "none"))

    def _lookup(self, load: Load, lanes: Lanes) -> str | None:
        """A load from a table of up to 16 floats, as for a 4-bit codebook, by a permutation."""
        function, [offset], register = self.function, load.index, self._permuted_lanes()
        if not (offset.reads and load.mask is TRUE and load.dtype == FLOAT32):
            return None
        low, high = value_range(offset)
        if not (load.source.constant and register and 0 <= low <= high < 16):
            return None
        if lanes.width % register:
            return None
        with function.within(0):
            if not (table := function.find(key := (load.source, high))):
                text = f"load({self.pointer(load.source)}, 0, 16, {high + 1})"
                table = function.blocks[0].values[key] = function.assign("table", text)
        return f"lookup({table}, {self.value(offset)}, {register})"

    def _in_lane(self, offset: Expr, lanes: Lanes, lane: int) -> Expr:
        """`offset` in one lane, as a scalar."""
        start = self.start(lanes.var)
        if (lanes.var, start) not in self._first_lanes:
            with self.function.within(self.function.depth([lanes.var])):
                self._first_lanes[lanes.var, start] = self.bound(start, lanes.var.extent)
        return substitute([offset], {lanes.var: add(self._first_lanes[lanes.var, start], lane)})[0]


def _as_range_test(condition: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Matches `others and 0 <= value < length` for a loaded value: one unsigned comparison."""
    match build.conjuncts(condition) if condition.reads and condition.dtype == BOOL else ():
        case [*others, Apply("nonnegative", (value,)), Apply("nonnegative", (gap,))]:
            if (length := add(value, gap, 1)).is_size and intervals.nonnegative(length):
                return value, length, build.all_of(others)
    return None


def _is_worth_lanes(bodies: Sequence[Expr], var: Var, counters: Sequence[Var]) -> bool:
    if not (vectorize.fills_lanes(var) and has_uniform_bounds(bodies, var)):
        return False
    return vectorize.cheapest(bodies, [var, None], counters) is var
