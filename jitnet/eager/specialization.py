"""Finding the plan for a call's sizes: exact at first, symbolic once a size has changed.

Every integer that a call may vary (the lengths of its operands' axes, then its size arguments,
then what was read from data) has a position in one vector, and that position is its symbol.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitnet import trees
from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.dtypes import is_integer
from jitnet.compiler.ir import Const, Expr, Symbol, const
from jitnet.compiler.nodes import Input, Node
from jitnet.compiler.ranges import LARGEST_SIZE
from jitnet.compiler.sizes import Sizes, replayed
from jitnet.eager.pullbacks import Pullback, storage_of
from jitnet.eager.relays import Leg, Relay, legs_of
from jitnet.lang.scalars import Scalar, Size, from_expr
from jitnet.lang.shapes import Unknown
from jitnet.lang.tracing import LOCK, Trace, tracing
from jitnet.lang.values import Value, node_of
from jitnet.runtime.bounded import Bounded
from jitnet.runtime.counters import TOTALS
from jitnet.runtime.plans import Binding, Plan

Numbers: TypeAlias = tuple[int, ...]
Body: TypeAlias = Callable[[list[Value], list[int]], Any]
"""Traces a function, given its operands and its size arguments."""

_MOST_PLANS = 32
_MOST_BINDINGS = 256
_FEW_BINDINGS = 2  # beyond these, sizes are taken to keep changing


class Result(NamedTuple):
    """Stands for the output `number` among the leaves of a function's result."""

    number: int


@dataclass(eq=False)
class Variant:
    """One trace, and the sizes that it is right for."""

    legs: list[Leg]
    """If it calls the host on the way, the plans that run before `plan`."""
    plan: Plan
    sizes: tuple[Const | Symbol, ...]
    """For each position, its symbol or its fixed value."""
    conditions: tuple[Expr, ...]
    captured: list[Any]
    """The outside arrays and tensors that follow the operands as inputs."""
    structure: trees.Structure
    leaves: list[Any]
    sequels: Bounded[Hashable, Family] | None
    """If the plan only computes a value that the trace must read: what goes on from there."""
    watches: tuple[tuple[Callable[[], Any], Any], ...]
    writes: list[tuple[Any, str, Result | None]]
    """The variables to change after a run, each with which part of it, and to what."""
    actions: list[Callable[[], object]]
    pullback: Pullback | None
    sizes_at: Callable[[Numbers], Sizes] = Sizes

    @property
    def plans(self) -> list[Plan]:
        """All of its plans, in order."""
        return [*(leg.plan for leg in self.legs), self.plan]

    @property
    def is_plain(self) -> bool:
        """Whether it makes one tensor from its operands alone."""
        single = self.structure is None and type(self.leaves[0]) is Result
        return single and not (self.captured or self.watches or self.writes or self.actions)

    def is_current(self) -> bool:
        """Whether the Python state that the trace relied on is still the same."""
        return all(read() == value for read, value in self.watches)

    def fitted(self, numbers: Numbers) -> Sizes | None:
        """The values of its sizes at `numbers`, if it is right for them."""
        for size, number in zip(self.sizes, numbers, strict=True):
            if number != size.literal if isinstance(size, Const) else number < size.low:
                return None
        sizes = self.sizes_at(numbers)
        return sizes if all(sizes.shape(self.conditions)) and self.is_current() else None


@dataclass(eq=False)
class Family:
    """The plans for calls that differ only in their numbers."""

    backend: Backend
    operands: Sequence[tuple[Any, int]]
    """The type and rank of each operand."""
    arguments: int
    """How many size arguments there are."""
    together: frozenset[int] = frozenset()
    """Positions that all turn symbolic as soon as one does."""
    earlier: tuple[Const | Symbol, ...] = ()
    """The sizes that the plan before this one was traced with."""
    answers: tuple[int | tuple[Any, ...], ...] = ()
    """For each value read from data so far: how many integers it had, or its other elements."""
    variants: list[Variant] = field(default_factory=list)
    bindings: Bounded[Numbers, tuple[Variant, Binding]] = field(
        default_factory=lambda: Bounded(_MOST_BINDINGS)
    )
    _first: Numbers | None = None
    _turned: set[int] = field(default_factory=set)

    def run(
        self, numbers: Numbers, inputs: list[Storage], body: Body
    ) -> tuple[Variant, Binding, list[Storage]]:
        """Runs the function, and returns the last plan that it took with that plan's outputs."""
        family = self
        while True:
            found = family.bindings.recall(numbers)
            if found is None or (found[0].watches and not found[0].is_current()):
                found = family.bind(numbers, body)
            else:
                TOTALS.cache_hits += 1
            variant, binding = found
            if variant.captured:
                outputs = binding(
                    inputs + [storage_of(owner, self.backend) for owner in variant.captured]
                )
            else:
                outputs = binding(inputs)
            if variant.sequels is None:
                return variant, binding, outputs
            family, numbers = family._sequel(variant, numbers, outputs[0])

    def plans(
        self, numbers: Numbers, inputs: list[Storage], body: Body, compiled: bool = False
    ) -> list[Plan]:
        """The plans that `run` would take. Only those whose results the trace reads are run."""
        with LOCK:
            variant, _ = self.variant(numbers, body)
        if variant.sequels is None and not compiled:
            return variant.plans
        _, binding = self.bind(numbers, body)
        if variant.sequels is None:
            return variant.plans
        [read] = binding(inputs + [storage_of(owner, self.backend) for owner in variant.captured])
        family, numbers = self._sequel(variant, numbers, read)
        return [*variant.plans, *family.plans(numbers, inputs, body, compiled)]

    def _sequel(self, variant: Variant, numbers: Numbers, read: Storage) -> tuple[Family, Numbers]:
        assert variant.sequels is not None
        elements = tuple(self.backend.read(read).reshape(-1).tolist())
        counted = is_integer(read.dtype)
        answer = len(elements) if counted else elements
        key = repr(answer)  # tells 0.0 from -0.0, and finds a NaN again
        family = variant.sequels.recall(key) or variant.sequels.remember(
            key,
            Family(
                self.backend,
                self.operands,
                self.arguments,
                earlier=variant.sizes,
                answers=(*self.answers, answer),
            ),
        )
        return family, numbers + elements if counted else numbers

    def bind(self, numbers: Numbers, body: Body) -> tuple[Variant, Binding]:
        """The plan for `numbers`, compiled and ready."""
        with LOCK:
            variant, sizes = self.variant(numbers, body)
            legs, plan = variant.legs, variant.plan
            binding = Relay(legs, plan, sizes) if legs else Binding(plan, sizes)
            if variant.sizes_at is Sizes and len(self.bindings) > _FEW_BINDINGS:
                variant.sizes_at = replayed(sizes)
            return self.bindings.remember(numbers, (variant, binding))

    def variant(self, numbers: Numbers, body: Body) -> tuple[Variant, Sizes]:
        """The trace for `numbers`: the first that fits, or else a new one."""
        for variant in self.variants:
            if (sizes := variant.fitted(numbers)) is not None:
                return variant, sizes
        first = self._first or numbers
        turned = self._turned | {p for p, number in enumerate(numbers) if number != first[p]}
        turned |= self.together if turned & self.together else set()
        variant = self._trace(numbers, turned, body)
        self._first, self._turned = first, turned  # a call that was refused leaves no mark
        self.variants = [*self.variants[1 - _MOST_PLANS :], variant]
        return variant, Sizes(numbers)

    def _trace(self, numbers: Numbers, turned: set[int], body: Body) -> Variant:
        TOTALS.traces += 1
        axes = sum(rank for _, rank in self.operands)
        sizes = list(self.earlier)
        for position in range(len(sizes), len(numbers)):
            low = int(position < axes)  # an empty tensor always gets a plan of its own
            symbolic = position in turned and low <= numbers[position] < LARGEST_SIZE
            sizes.append(Symbol(position, low) if symbolic else const(numbers[position]))
        with tracing(numbers) as trace:
            pending = iter(sizes)
            inputs: list[Node] = [
                Input(tuple(next(pending) for _ in range(rank)), dtype)
                for dtype, rank in self.operands
            ]
            arguments = [from_expr(next(pending)) for _ in range(self.arguments)]
            trace.answers = [
                [from_expr(next(pending)) for _ in range(a)] if isinstance(a, int) else list(a)
                for a in self.answers
            ]
            sequels: Bounded[Hashable, Family] | None = None
            try:
                result = body([Value(node) for node in inputs], arguments)
            except Unknown as unknown:
                result, sequels = unknown.value, Bounded(_MOST_PLANS)
            return self._variant(trace, tuple(sizes), inputs, result, sequels)

    def _variant(
        self,
        trace: Trace,
        sizes: tuple[Const | Symbol, ...],
        operands: list[Node],
        result: Any,
        sequels: Bounded[Hashable, Family] | None,
    ) -> Variant:
        leaves, structure = trees.flatten(result)
        outputs: list[Node] = []
        leaves = [_leaf(leaf, outputs) for leaf in leaves]
        results, written = list(outputs), () if sequels is not None else trace.writes
        writes = [(key[0].target, key[1], _leaf(trace.state[key], outputs)) for key in written]
        captured = trace.captured_inputs()
        inputs = [*operands, *captured]
        tracked = [n for n, node in enumerate(inputs) if node in trace.leaves]
        # A training step's results are not recorded: that would keep its old weights alive.
        trains = any(field == "grad" or variable._tracked for variable, field, _ in writes)
        pullback = None
        if tracked and results and sequels is None and not trains and not trace.host_calls:
            pullback = Pullback(inputs, results, tracked, trace.guards.equalities, self.backend)
        return Variant(
            *legs_of(trace, inputs, outputs, self.backend),
            sizes,
            tuple(trace.guards.conditions),
            list(captured.values()),
            structure,
            leaves,
            sequels,
            tuple(trace.watches.values()),
            writes,
            trace.actions,
            pullback,
        )


def _leaf(leaf: Any, outputs: list[Node]) -> Any:
    """What stands for one leaf of a traced result: an output, a size, or the leaf itself."""
    if isinstance(leaf, Size):
        return leaf._expr
    if isinstance(leaf, Scalar) or hasattr(leaf, "_traced"):
        outputs.append(node_of(leaf))
        return Result(len(outputs) - 1)
    return leaf


def assemble(variant: Variant, binding: Binding, outputs: Sequence[Any]) -> Any:
    """The function's result, with `outputs` in their places."""
    leaves = (
        outputs[leaf.number]
        if type(leaf) is Result
        else binding.sizes[leaf]
        if isinstance(leaf, Expr)
        else leaf
        for leaf in variant.leaves
    )
    return trees.unflatten(variant.structure, leaves)
