"""Specialization on shapes and Python state: exact sizes at first, symbolic once one has changed.

Every integer that a call may vary has a position in one vector, `Numbers`, and that position is
the number of its symbol.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import DType, is_integer
from jitnet.compiler.ir.expr import FALSE, ZERO, Const, Expr, HintedSymbol, Symbol, const
from jitnet.compiler.ir.graph import Input, Node, Shape
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.intervals import LARGEST_SIZE
from jitnet.compiler.symbolic.polynomials import add, product
from jitnet.compiler.symbolic.shape_env import ShapeEnv, compile_shape_function
from jitnet.eager.guards.observation import Observation, RetraceWithIntegers
from jitnet.eager.jit.entries import CacheEntry, Numbers, Objects, entry_of
from jitnet.eager.jit.graph_breaks import WithCallbacks
from jitnet.eager.jit.programs import TracedProgram
from jitnet.errors import ArgumentError
from jitnet.lang.scalars import from_expr
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import tracing
from jitnet.lang.values import Value
from jitnet.runtime.plan import Executable
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks
from jitnet.utils.lru import LRUCache

Body: TypeAlias = Callable[[list[Value], list[int]], Any]
"""Traces a function, given its operands and its size arguments."""

SizeHint: TypeAlias = int | Literal["traced"] | None
"""What cost models take for each symbolic size: a number, or its value in the traced call."""

_MOST_ENTRIES = 32
_MOST_SHAPES = 256
_MOST_STATES = 128  # executables for one set of sizes, which differ in Python state
_ALIGNMENT = 16  # elements; rows of a multiple are whole vectors in every type
_FEW_SHAPES = 2  # beyond these, compiling the shape function pays


def as_size_hint(hint: Any) -> SizeHint:
    """Checks a `size_hint=` argument."""
    if hint is None or (isinstance(hint, str) and hint == "traced"):
        return hint  # type: ignore[return-value]
    if isinstance(hint, bool) or not (isinstance(hint, Integral) and 0 < int(hint) < LARGEST_SIZE):
        raise ArgumentError(f"size_hint must be a positive integer or 'traced', not {hint!r}")
    return int(hint)


def _symbol(position: int, low: int, hint: SizeHint, number: int) -> Symbol:
    if hint is None:
        return Symbol(position, low)
    return HintedSymbol(position, low, number if hint == "traced" else hint)


class Signature(NamedTuple):
    """What all calls with one cache key have in common."""

    backend: Backend
    operands: Sequence[tuple[DType, int]]
    """The type and rank of each operand."""
    size_arguments: int
    linked: frozenset[int]
    """Positions that all become symbolic as soon as one does."""
    root_names: tuple[str, ...] = ()
    """For a user's function: names for it and for the static arguments that its guards take."""
    on_retrace: Callable[[str], None] | None = None
    """Called with the name of the Python state that has caused a new trace."""
    size_hint: SizeHint = None
    symbolic: Callable[[int, Numbers], frozenset[int]] | None = None
    """Further positions to make symbolic, given the number of graph breaks so far."""
    compiles_once: bool = False
    """Whether one symbolic trace must serve all sizes, even if large ones would gain by another."""

    def shapes(self, sizes: Sequence[Expr]) -> list[Shape]:
        """The operands' shapes, which are the first of `sizes`."""
        pending = iter(sizes)
        return [tuple(itertools.islice(pending, rank)) for _, rank in self.operands]

    def large_and_aligned(self, sizes: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        """The condition for a second symbolic trace, and the remainders that it makes zero.

        A GPU loads rows of unknown alignment element by element, which slows a GEMM tenfold.
        """
        shapes = self.shapes(sizes)
        rows = [shape[-1] for shape in shapes if shape[1:] and isinstance(shape[-1], Symbol)]
        if self.compiles_once or not (rows and self.backend.cost_model.is_simt):
            return FALSE, []
        is_large = index.at_least(add(*map(product, shapes)), const(OPTIONS.min_streamed))
        remainders = [index.mod(row, const(_ALIGNMENT)) for row in rows]
        return build.all_of([is_large, *(build.equal(x, ZERO) for x in remainders)]), remainders


@dataclass(eq=False)
class TraceCache:
    """The traces for one signature, and their executables by size."""

    signature: Signature
    earlier: tuple[TracedProgram, ...] = ()
    """After graph breaks: the programs that ended at each."""
    earlier_sizes: tuple[Const | Symbol, ...] = ()
    read_back: tuple[int | tuple[Any, ...], ...] = ()
    """For each of those breaks: the count of the integers read back, or else the elements."""
    entries: list[CacheEntry] = field(default_factory=list)
    executables: LRUCache[Numbers, list[tuple[CacheEntry, Executable]]] = field(
        default_factory=lambda: LRUCache(_MOST_SHAPES)
    )
    _first: Numbers | None = None
    _dynamic: frozenset[int] = frozenset()
    _needs_integers: bool = False

    def entry(
        self, numbers: Numbers, body: Body, roots: Sequence[Any]
    ) -> tuple[CacheEntry, ShapeEnv, Objects]:
        """The first entry whose guards hold, or else a new one. Only the latter takes a lock."""
        for entry in self.entries:
            sizes = entry.shape_env(numbers)
            if sizes is not None and (found := entry.accept(*roots)) is not None:
                return entry, sizes, found
        with locks.TRACE:
            for entry in self.entries:
                sizes = entry.shape_env(numbers)
                if sizes is not None and (found := entry.find(*roots)) is not None:
                    if entry.accept(*roots) is None:
                        entry = self.relower(entry, found)
                    break
            else:
                entry, found = self._add_trace(numbers, body, roots)
        return entry, ShapeEnv(numbers), found

    def bind(self, entry: CacheEntry, sizes: ShapeEnv, numbers: Numbers) -> Executable:
        """Compile the entry's plans if need be, and cache their executable for `numbers`."""
        callbacks, plan = entry.lowered[:2]
        executable = WithCallbacks(callbacks, plan, sizes) if callbacks else Executable(plan, sizes)
        if entry.shape_function is ShapeEnv and len(self.executables) > _FEW_SHAPES:
            entry.shape_function = compile_shape_function(sizes)
        others = [pair for pair in self.executables.get(numbers, ()) if pair[0] is not entry]
        self.executables.put(numbers, [(entry, executable), *others[: _MOST_STATES - 1]])
        return executable

    def relower(self, entry: CacheEntry, found: Objects, gives: Collection[int] = ()) -> CacheEntry:
        """Replace `entry` by `entry.relowered(found, gives)`."""
        with locks.TRACE:
            self._add(new := entry.relowered(found, gives), lambda other: other is entry)
        return new

    def continuation(
        self, entry: CacheEntry, numbers: Numbers, value: Storage
    ) -> tuple[TraceCache, Numbers]:
        """The cache and the sizes for what follows a graph break that has read back `value`."""
        assert entry.continuations is not None and entry.program is not None
        elements = tuple(self.signature.backend.read(value).reshape(-1).tolist())
        are_sizes = is_integer(value.dtype)
        read = len(elements) if are_sizes else elements
        key: Hashable = repr(read)  # tells 0.0 from -0.0, and finds a NaN again
        if (cache := entry.continuations.lookup(key)) is None:
            earlier = (*self.earlier, entry.program), entry.sizes, (*self.read_back, read)
            cache = entry.continuations.put(key, TraceCache(self.signature, *earlier))
        return cache, numbers + elements if are_sizes else numbers

    def _add_trace(
        self, numbers: Numbers, body: Body, roots: Sequence[Any]
    ) -> tuple[CacheEntry, Objects]:
        changed, linked = self._changed_state(roots), self.signature.linked
        first = numbers if changed else self._first or numbers  # new state may bring new sizes
        dynamic = self._dynamic | {p for p, number in enumerate(numbers) if number != first[p]}
        dynamic |= linked if dynamic & linked else frozenset()
        if self.signature.symbolic:
            dynamic |= self.signature.symbolic(len(self.earlier), numbers)
        entry, found = self._trace(numbers, dynamic, body, roots)
        self._first, self._dynamic = first, dynamic  # only now, so that a failed call has no effect
        self._add(entry, lambda other: other.is_dead)
        if changed and self.signature.on_retrace:
            self.signature.on_retrace(changed)
        return entry, found

    def _changed_state(self, roots: Sequence[Any]) -> str | None:
        """If every entry's guard on Python state fails: the name of what fails the newest."""
        changed = None
        for guard in (entry.guard for entry in self.entries if entry.guard):
            if isinstance(line := guard.check(*roots), tuple):
                return None
            changed = guard.subjects[line]
        return changed

    def _add(self, new: CacheEntry, is_stale: Callable[[CacheEntry], bool]) -> None:
        """Add an entry, and drop the stale ones with all that they keep alive."""
        self.entries = [*(x for x in self.entries[1 - _MOST_ENTRIES :] if not is_stale(x)), new]
        for pairs in list(self.executables.values()):
            pairs[:] = [pair for pair in pairs if not is_stale(pair[0])]

    def _symbols(
        self, numbers: Numbers, dynamic: frozenset[int], hint: SizeHint
    ) -> tuple[Const | Symbol, ...]:
        if self._needs_integers:
            return tuple(map(const, numbers))
        axes, sizes = sum(rank for _, rank in self.signature.operands), list(self.earlier_sizes)
        for position in range(len(sizes), len(numbers)):
            low = int(position < axes)  # an empty tensor always gets a plan of its own
            symbolic = position in dynamic and low <= numbers[position] < LARGEST_SIZE
            symbol = _symbol(position, low, hint, numbers[position])
            sizes.append(symbol if symbolic else const(numbers[position]))
        return tuple(sizes)

    def _trace(
        self, numbers: Numbers, dynamic: frozenset[int], body: Body, roots: Sequence[Any]
    ) -> tuple[CacheEntry, Objects]:
        COUNTERS.traces += 1
        signature = self.signature
        backend, operands, size_arguments, _, names, *_ = signature
        sizes = self._symbols(numbers, dynamic, signature.size_hint)
        if ShapeEnv(numbers)[signature.large_and_aligned(sizes)[0]]:
            sizes = self._symbols(numbers, dynamic, signature.size_hint or "traced")
        with tracing(numbers) as trace:
            trace.has_block_dots = backend.cost_model.has_block_dots
            condition, remainders = signature.large_and_aligned(sizes)
            if trace.guards.decide(condition):
                trace.guards.equalities += remainders
            typed = zip(signature.shapes(sizes), operands, strict=True)
            inputs: list[Node] = [Input(shape, dtype) for shape, (dtype, _) in typed]
            pending = iter(sizes[sum(rank for _, rank in operands) :])
            arguments = [from_expr(next(pending)) for _ in range(size_arguments)]
            trace.read_back = [
                [from_expr(next(pending)) for _ in range(x)] if isinstance(x, int) else list(x)
                for x in self.read_back
            ]
            observation = Observation(trace, zip(names, roots, strict=True)) if names else None
            call = functools.partial(body, [Value(node) for node in inputs], arguments)
            try:
                result = observation.run(call) if observation else call()
            except GraphBreak as graph_break:
                result = graph_break.with_traceback(None)
            except RetraceWithIntegers:
                self._needs_integers = True
                return self._trace(numbers, dynamic, body, roots)
            return entry_of(trace, observation, inputs, sizes, result, self.earlier, backend)
