"""Finding the plan for a call's sizes: exact at first, symbolic once a size has changed.

Every integer that a call may vary (the lengths of its operands' axes, then its size arguments,
then what was read from data) has a position in one vector, and that position is its symbol.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import is_integer
from jitnet.compiler.ir.expr import Const, Symbol, const
from jitnet.compiler.ir.graph import Input, Node
from jitnet.compiler.symbolic.intervals import LARGEST_SIZE
from jitnet.compiler.symbolic.shape_env import ShapeEnv, compile_shape_function
from jitnet.eager.autograd.vjp import storage_of
from jitnet.eager.guards.observation import Observation, RetraceWithIntegers, resolved
from jitnet.eager.jit.entries import Numbers, Objects, Variant, variant_of
from jitnet.eager.jit.graph_breaks import Relay
from jitnet.lang.scalars import from_expr
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import tracing
from jitnet.lang.values import Value
from jitnet.runtime.plan import Executable, Plan
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks
from jitnet.utils.lru import LRUCache

Body: TypeAlias = Callable[[list[Value], list[int]], Any]
"""Traces a function, given its operands and its size arguments."""

_MOST_PLANS = 32
_MOST_BINDINGS = 256
_MOST_STATES = 128  # of Python's state, for the same sizes
_FEW_BINDINGS = 2  # beyond these, sizes are taken to keep changing


class Guarded(NamedTuple):
    """What a family needs in order to guard a user's function."""

    names: tuple[str, ...]
    """Those of the roots: the function, and then the static arguments that are objects."""
    on_retrace: Callable[[str], None]
    """Is told the name of what has changed."""


@dataclass(eq=False)
class Family:
    """The plans for calls that differ only in their numbers and in the Python state they read."""

    backend: Backend
    operands: Sequence[tuple[Any, int]]
    """The type and rank of each operand."""
    arguments: int
    """How many size arguments there are."""
    together: frozenset[int] = frozenset()
    """Positions that all turn symbolic as soon as one does."""
    guarded: Guarded | None = None
    earlier: tuple[Const | Symbol, ...] = ()
    """The sizes that the plan before this one was traced with."""
    read_back: tuple[int | tuple[Any, ...], ...] = ()
    """For each value read from data so far: how many integers it had, or its other elements."""
    variants: list[Variant] = field(default_factory=list)
    bindings: LRUCache[Numbers, list[tuple[Variant, Executable]]] = field(
        default_factory=lambda: LRUCache(_MOST_BINDINGS)
    )
    _first: Numbers | None = None
    _turned: set[int] = field(default_factory=set)
    _is_exact: bool = False
    """Whether the function needs its sizes as Python's own integers."""

    def run(
        self, numbers: Numbers, inputs: list[Storage], body: Body, roots: Sequence[Any] = ()
    ) -> tuple[Variant, Executable, list[Storage], Objects]:
        """Runs the function. Gives the last plan that it took, its outputs and outside objects."""
        family = self
        while True:
            for variant, binding in family.bindings.lookup(numbers) or ():  # noqa: B007
                found = variant.accept(*roots) if roots or variant.watches else ()
                if found is not None:
                    COUNTERS.cache_hits += 1
                    break
            else:
                variant, binding, found = family.bind(numbers, body, roots)
            if variant.compiled.captured:
                outputs = binding(inputs + self._captured(variant, found))
            else:
                outputs = binding(inputs)
            if variant.sequels is None:
                return variant, binding, outputs, found
            family, numbers = family._sequel(variant, numbers, outputs[0])

    def _captured(self, variant: Variant, found: Objects) -> list[Storage]:
        owners = resolved(variant.compiled.captured, found) if found else variant.compiled.captured
        return [storage_of(owner, self.backend) for owner in owners]

    def plans(
        self,
        numbers: Numbers,
        inputs: list[Storage],
        body: Body,
        roots: Sequence[Any] = (),
        compiled: bool = False,
    ) -> list[Plan]:
        """The plans that `run` would take. Only those whose results the trace reads are run."""
        with locks.TRACE:
            variant, sizes, found = self._variant(numbers, body, roots)
        if variant.sequels is None and not compiled:
            return variant.plans
        binding = self._bound(variant, sizes, numbers)
        if variant.sequels is None:
            return variant.plans
        [read] = binding(inputs + self._captured(variant, found))
        family, numbers = self._sequel(variant, numbers, read)
        return [*variant.plans, *family.plans(numbers, inputs, body, roots, compiled)]

    def _sequel(self, variant: Variant, numbers: Numbers, read: Storage) -> tuple[Family, Numbers]:
        assert variant.sequels is not None
        elements = tuple(self.backend.read(read).reshape(-1).tolist())
        counted = is_integer(read.dtype)
        answer = len(elements) if counted else elements
        key = repr(answer)  # tells 0.0 from -0.0, and finds a NaN again
        family = variant.sequels.lookup(key) or variant.sequels.put(
            key,
            Family(
                self.backend,
                self.operands,
                self.arguments,
                guarded=self.guarded,
                earlier=variant.sizes,
                read_back=(*self.read_back, answer),
            ),
        )
        return family, numbers + elements if counted else numbers

    def bind(
        self, numbers: Numbers, body: Body, roots: Sequence[Any]
    ) -> tuple[Variant, Executable, Objects]:
        """The plan for `numbers`, compiled and ready."""
        with locks.TRACE:
            variant, sizes, found = self._variant(numbers, body, roots)
        return variant, self._bound(variant, sizes, numbers), found

    def _bound(self, variant: Variant, sizes: ShapeEnv, numbers: Numbers) -> Executable:
        legs, plan = variant.compiled.legs, variant.plan
        binding = Relay(legs, plan, sizes) if legs else Executable(plan, sizes)
        if variant.sizes_at is ShapeEnv and len(self.bindings) > _FEW_BINDINGS:
            variant.sizes_at = compile_shape_function(sizes)
        others = [pair for pair in self.bindings.get(numbers, ()) if pair[0] is not variant]
        self.bindings.put(numbers, [(variant, binding), *others[: _MOST_STATES - 1]])
        return binding

    def _variant(
        self, numbers: Numbers, body: Body, roots: Sequence[Any]
    ) -> tuple[Variant, ShapeEnv, Objects]:
        """The trace for `numbers`: the first that fits, or else a new one."""
        for variant in self.variants:
            if (sizes := variant.fitted(numbers)) is None or (
                found := variant.find(*roots)
            ) is None:
                continue
            if (unfolded := variant.unfolded(found)) is not variant:
                self._replace(lambda other: other is variant, unfolded)  # noqa: B023
                return unfolded, ShapeEnv(numbers), found
            return variant, sizes, found
        first = self._first or numbers
        if changed := self._changed_state(roots):
            first = numbers  # other state may well come with other sizes
        turned = self._turned | {p for p, number in enumerate(numbers) if number != first[p]}
        turned |= self.together if turned & self.together else set()
        variant, found = self._trace(numbers, turned, body, roots)
        self._first, self._turned = first, turned  # a call that was refused leaves no mark
        self._replace(lambda other: other.guard is not None and other.guard.is_dead, variant)
        if changed and self.guarded:
            self.guarded.on_retrace(changed)
        return variant, ShapeEnv(numbers), found

    def _changed_state(self, roots: Sequence[Any]) -> str | None:
        """If no trace has seen the present Python state: what differs from the newest trace."""
        changed = None
        for guard in (variant.guard for variant in self.variants if variant.guard):
            if isinstance(line := guard.check(*roots), tuple):
                return None
            changed = guard.subjects[line]
        return changed

    def _replace(self, is_stale: Callable[[Variant], bool], new: Variant) -> None:
        """Adds a variant, and lets go of the stale ones with all that they hold."""
        self.variants = [*(x for x in self.variants[1 - _MOST_PLANS :] if not is_stale(x)), new]
        for pairs in list(self.bindings.values()):
            pairs[:] = [pair for pair in pairs if not is_stale(pair[0])]

    def _symbols(self, numbers: Numbers, turned: set[int]) -> tuple[Const | Symbol, ...]:
        if self._is_exact:
            return tuple(map(const, numbers))
        axes, sizes = sum(rank for _, rank in self.operands), list(self.earlier)
        for position in range(len(sizes), len(numbers)):
            low = int(position < axes)  # an empty tensor always gets a plan of its own
            symbolic = position in turned and low <= numbers[position] < LARGEST_SIZE
            sizes.append(Symbol(position, low) if symbolic else const(numbers[position]))
        return tuple(sizes)

    def _trace(
        self, numbers: Numbers, turned: set[int], body: Body, roots: Sequence[Any]
    ) -> tuple[Variant, Objects]:
        COUNTERS.traces += 1
        sizes = self._symbols(numbers, turned)
        with tracing(numbers) as trace:
            pending = iter(sizes)
            inputs: list[Node] = [
                Input(tuple(next(pending) for _ in range(rank)), dtype)
                for dtype, rank in self.operands
            ]
            arguments = [from_expr(next(pending)) for _ in range(self.arguments)]
            trace.read_back = [
                [from_expr(next(pending)) for _ in range(a)] if isinstance(a, int) else list(a)
                for a in self.read_back
            ]
            observation = self.guarded and Observation(
                trace, zip(self.guarded.names, roots, strict=True)
            )
            call = functools.partial(body, [Value(node) for node in inputs], arguments)
            sequels: LRUCache[Hashable, Family] | None = None
            try:
                result = observation.run(call) if observation else call()
            except GraphBreak as unknown:
                result, sequels = unknown.value, LRUCache(_MOST_PLANS)
            except RetraceWithIntegers:
                self._is_exact = True
                return self._trace(numbers, turned, body, roots)
            return variant_of(trace, observation, inputs, sizes, result, sequels, self.backend)
