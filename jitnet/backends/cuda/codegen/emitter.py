"""The base emitter for GPU kernels: thread and block indices, register tiles, and stores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from jitnet.backends.codegen.emitter import Emitter
from jitnet.backends.codegen.source import Lanes
from jitnet.backends.cuda.codegen import coalescing, fast_math, realignment
from jitnet.backends.cuda.targets import VECTOR
from jitnet.compiler.analysis.loops import stride_hint
from jitnet.compiler.ir.dtypes import BOOL, DType
from jitnet.compiler.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Carry,
    Const,
    Expr,
    Load,
    Source,
    Var,
    const,
    loads,
    serials,
)
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import Terms, add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

_WIDTHS = 8, 4, 2
_SECTOR, _LINE = 32, 128  # bytes
_AHEAD, _MIN_STEPS = 4, 32  # iterations; a shorter loop is better unrolled


class CudaEmitter(Emitter):
    """Emits one thread's code, with the kernel's axes replaced by functions of its indices."""

    own_parameters: tuple[str, ...] = "thread", "block"
    """The parameters that the toolchain supplies."""
    small_version: CudaEmitter | None = None
    """A version for small sizes, which runs when its grid has at most `max_blocks`."""
    max_blocks = 0

    def __init__(self, kernel: Kernel, threads: int, blocks: Expr) -> None:
        super().__init__(kernel)
        self.threads, self.blocks, self.shared_bytes = threads, blocks, 0
        self._fast_math = fast_math.allows_fast_math(kernel)
        self.settings: dict[str, object] = {"THREADS": threads}
        """Constants at the top of the source, which the toolchain reads."""
        self.thread = self.bound("thread", const(threads))
        self.block = self.bound("block", blocks)

    @staticmethod
    def flat(kernel: Kernel, threads: int, count: Expr) -> tuple[CudaEmitter, Expr]:
        """An emitter for a 1-D grid of `count` threads, and the global thread index."""
        emitter = CudaEmitter(kernel, threads, index.ceildiv(count, threads))
        emitter.exit_unless_below(number := add(mul(emitter.block, threads), emitter.thread), count)
        return emitter, number

    def text(self) -> str:
        settings = "".join(f"{name} = {value}\n" for name, value in self.settings.items())
        own = (f'{name}: "{name}"' for name in self.own_parameters)
        return f"{settings}\n\n{self.function.text(own)}"

    def named(self, stem: str, value: Expr, extent: Expr) -> Expr:
        """Assigns `value` to a variable. It must be below `extent` wherever it is used."""
        if extent is ONE or isinstance(value, Const | Var):
            return ZERO if extent is ONE else value
        function = self.function
        with function.within(function.depth(value.free)):
            name = function.assign(stem, self.value(value))
            return self.bound(name, extent, function.rows(value.free))

    def row(self, count: int) -> Expr:
        """An iota over the `count` rows of a register tile."""
        if count == 1:
            return ZERO
        return self.bound(self.function.assign("row", f"row_iota(0, {count})"), const(count), count)

    def lane(self, count: int, left: Expr | None = None) -> Expr:
        """An iota over the `count` lanes of a register tile, of which `left` are in bounds."""
        if count == 1:
            return ZERO
        var, block = Var(next(serials), const(count)), self.function.blocks[-1]
        block.bound.add(var)
        block.values["start", var] = "0"
        real = None if left is None else self.function.assign("left", self.value(left))
        block.lanes[var] = Lanes(var, count, real)
        return var

    def tile(self, stem: str | None, text: str, dtype: DType, like: Expr) -> Carry:
        """Binds `text` as a tile shaped like `like`. With no `stem`, it is already a variable."""
        function, state = self.function, Carry(next(serials), dtype)
        block = function.blocks[-1]
        block.bound.add(state)
        block.values[state] = function.assign(stem, text) if stem else text
        block.rows[state] = function.rows(like.free)
        if lanes := function.lanes(like.free):
            block.lanes[state] = lanes
        return state

    def position(
        self, stem: str, loops: Sequence[Var], number: Expr, lanes: int = 1
    ) -> dict[Expr, Expr]:
        """Unravels the flat vector index `number` to values of `loops`, the last vectorized."""
        shape = coalescing.vector_shape(loops, lanes)
        number = self.named(stem, number, polynomials.product(shape))
        digits = zip(index.unravel(number, shape), shape, strict=True)
        values = [self.named(stem, digit, length) for digit, length in digits]
        if lanes > 1:
            first, length = mul(values[-1], lanes), loops[-1].extent
            left = None if index.is_multiple(length, lanes) else sub(length, first)
            values[-1] = add(first, self.lane(lanes, left))
        return dict(zip(loops, values, strict=True))

    @contextmanager
    def steps(self, count: Expr, stem: str = "step") -> Iterator[Var]:
        """Emits a loop of `count` iterations, and yields its variable."""
        with self.loop(step := Var(next(serials), count), self.function.fresh(stem)):
            yield step

    def only_if(self, condition: Expr) -> AbstractContextManager[object]:
        """An `if` block, or none where `condition` always holds."""
        is_needed = condition is not TRUE
        return self.function.block(f"if {self.value(condition)}") if is_needed else nullcontext()

    def if_below(self, step: Expr, count: Expr) -> Iterator[Expr]:
        """Yields `step` once, inside `if step < count`; or not at all, if that never holds."""
        function, below = self.function, index.at_least(count, add(step, 1))
        if below is TRUE:
            yield step
        elif below is not FALSE:
            with function.block(f"if {self.value(below)}"):
                yield self.bound(function.assign("later", self.value(step)), count)

    def exit_unless_below(self, value: Expr, limit: Expr) -> None:
        """Emits an early return for threads without work. No barrier may follow."""
        if index.at_least(limit, add(value, 1)) is not TRUE:
            with self.function.block(f"if {self.value(index.at_least(value, limit))}"):
                self.function.line("return")

    def store_all(self, stores: Sequence[Store], values: Mapping[Expr, Expr]) -> None:
        """Emits `stores`, with `values` substituted for their loop variables."""
        kernel = Kernel((), tuple(stores))
        kernel = kernel.with_roots(substitute(kernel.roots, values))
        self.expect(kernel.roots)
        for store in kernel.stores:
            self.value(store.value)  # all loads come first, since a store might change them
        for store in kernel.stores:
            self.store(store)

    def poly(self, terms: Terms, first_lane: Var | None = None) -> str:
        """Emits a polynomial. On a GPU the first lane's index is always zero."""
        return super().poly({m: k for m, k in terms.items() if first_lane not in m})

    def is_aligned(self, offset: Expr, lanes: Lanes) -> bool:
        """Whether `offset` has unit stride over `lanes`, from a multiple of their width."""
        is_unit = self.lane_stride(offset, lanes) is ONE
        return is_unit and index.is_multiple(sub(offset, lanes.var), lanes.width)

    def _activation(self, expr: Expr) -> Apply | None:
        """The call in `expr` that fast math would replace, if nothing else uses it."""
        call = fast_math.match_activation(expr) if self._fast_math else None
        return call if call and self._uses[call] <= 1 else None

    def _pending(self, expr: Expr) -> Iterable[Expr]:
        parts, call = super()._pending(expr), self._activation(expr)
        return call.args if parts and call else parts

    def _emit(self, expr: Expr) -> str:
        if call := self._activation(expr):
            return f"{call.op}_activation({self._emitted(call.args[0])})"
        return super()._emit(expr)

    def _operation(self, expr: Apply) -> str:
        text = super()._operation(expr)
        return f"fast_{text}" if self._fast_math and fast_math.has_fast_form(expr) else text

    def _load(self, load: Load) -> str:
        return self._joined(load) or self._realigned(load) or super()._load(load)

    def _realigned(self, load: Load) -> str | None:
        """Emits a vector that no single instruction loads, from aligned ones."""
        function, lanes = self.function, self.function.lanes(load.free)
        if not lanes or lanes.remaining or function.lanes(load.free - {lanes.var}):
            return None
        is_plain = self.is_aligned(load.index[0], lanes) and lanes.var not in load.mask.free
        if is_plain or load.source in self._targets:
            return None
        if not (found := realignment.cover(load, lanes)):
            return None
        names, starts, length = list[str](), dict[realignment.Chunk, int](), 0
        for chunk in dict.fromkeys(chunk for chunk, _ in found):
            if not (name := function.find(key := (load.source, chunk))):
                whole = Load(load.source, (add(chunk.start, self.lane(chunk.width)),), chunk.mask)
                name = function.blocks[-1].values[key] = function.assign("v", super()._load(whole))
            names.append(name)
            starts[chunk], length = length, length + chunk.width
        places = [starts[chunk] + place for chunk, place in found]
        if len(names) == 1 and places == [*range(length)]:
            return names[0]
        return f"pick_lanes({', '.join([*names, *map(str, places)])})"

    def _joined(self, load: Load) -> str | None:
        """Emits adjacent loads, of scalars or short vectors, as one if they fill an aligned one."""
        function, (source, [offset], mask) = self.function, (load.source, load.index, load.mask)
        lanes = function.lanes(load.free)
        unit, first = (lanes.width, sub(offset, lanes.var)) if lanes else (1, offset)
        is_uneven = function.lanes(first.free | mask.free) or (lanes and lanes.remaining)
        if is_uneven or function.rows(load.free) > 1 or source in self._targets:
            return None
        distance = polynomials.terms(offset).get((), 0)
        for width in (n for n in _WIDTHS if n > unit and distance % unit == 0):
            back, starts = distance % width, range(0, width, unit)
            pack = [Load(source, (add(offset, n - back),), mask) for n in starts]
            fits = width * load.dtype.itemsize <= VECTOR and load.dtype != BOOL
            is_aligned = index.is_multiple(start := sub(first, back), width)
            if fits and is_aligned and self._expected.issuperset(pack):
                whole = super()._load(Load(source, (add(start, self.lane(width)),), mask))
                name = function.assign("v", whole)
                parts = [f"extract_lanes({name}, {n}, {unit})" for n in starts]
                function.blocks[-1].values.update(zip(pack, parts, strict=True))
                return parts[back // unit]
        return None

    def store(self, store: Store) -> None:
        if not store.combine and (forward := self._forward(store.index[0], store.mask)):
            text = f"reverse_lanes({self.value(store.value)})"
            value = self.tile("v", text, store.value.dtype, like=forward)
            store = replace(store, index=(forward,), value=value)
        super().store(store)

    def _forward(self, offset: Expr, mask: Expr) -> Expr | None:
        """For an aligned vector that runs backwards, the offset of the same elements in order."""
        lanes = self.function.lanes(offset.free)
        if not lanes or lanes.remaining or self.function.lanes(mask.free):
            return None
        forward = add(offset, mul(lanes.var, 2), 1 - lanes.width)
        return forward if self.is_aligned(forward, lanes) else None

    def prefetch(self, roots: Sequence[Expr], step: Var) -> None:
        """Prefetches what a long loop's threads share, for which they would all wait at once."""
        function, lines = self.function, dict[tuple[Source, Expr, int], Load]()
        everywhere = frozenset[Expr]().union(*(load.free for load in loads(*roots)))
        for load in loads(*roots) if estimate(step.extent) >= _MIN_STEPS else ():
            [offset], size = load.index, load.dtype.itemsize
            is_plain = load.source not in self._targets and not any(x.reads for x in load.args)
            is_streamed = (
                function.is_bound(load.free) and stride_hint(offset, step) * size >= _SECTOR
            )
            if is_plain and is_streamed and load.free < everywhere:
                distance = polynomials.terms(offset).get((), 0)
                lines[load.source, sub(offset, distance), distance * size // _LINE] = load
        later: dict[Expr, Expr] = {step: index.minimum(add(step, _AHEAD), sub(step.extent, 1))}
        for load in lines.values():
            lanes = function.lanes(load.free)
            offset, mask = substitute(load.args, later | ({lanes.var: ZERO} if lanes else {}))
            function.line(f"prefetch_l2({self._address(load.source, offset, mask, None)})")

    def _access(self, verb: str, buffer: Source, offset: Expr, lanes: Lanes | None) -> str:
        return f"{verb}_aligned" if lanes and self.is_aligned(offset, lanes) else verb

    def _divisions(self, value: Expr, divisor: Expr) -> tuple[str, str]:
        low, high = intervals.interval(value)
        if low >= 0 and max(high, intervals.interval(divisor)[1]) < 2**32:
            return "udiv32", "urem32"
        return super()._divisions(value, divisor)
