"""The compiled variants of one stage of an executor, as plain data, and the choice among them.

A variant is a chain of steps: one plan, or several where a shape depends on data. Static and
symbolic plans may round differently, so a call takes the variant that this process would have
traced for it, whatever else is saved. Only variants that were compiled ahead serve any call.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import Backend, Sizes, Storage
from jitnet.compiler.ir.dtypes import as_dtype, is_integer
from jitnet.graph.ir.values import ShapeTensor, flatten
from jitnet.runtime.compiled_plan import BoundPlan, CompiledPlan
from jitnet.runtime.plan_cache import PlanStore
from jitnet.runtime.sizes import SizeProgram
from jitnet.runtime.stats import COUNTERS
from jitnet.utils.lru import LRUCache

Numbers: TypeAlias = tuple[int, ...]
Label: TypeAlias = Hashable
"""Names a tensor alike in every process: a feed's name, or the place of a node's output."""

OUTPUT, INPUT, LIST, SHAPE = range(4)
"""A stage's result is None, or one of these with a number, items, or (type, shape, sizes)."""

_MOST_VARIANTS = 64
_MOST_SHAPES = 256


class StepData(NamedTuple):
    """A plan, and the sizes that it is valid for."""

    plan: str | None
    """Its name in the plan cache, if it could be saved."""
    pattern: tuple[tuple[bool, int], ...]
    """For each of a call's numbers: whether it is symbolic, and its least or only value."""
    sizes: SizeProgram
    conditions: tuple[int, ...]
    takes: tuple[tuple[int, int], ...]
    """Its further inputs: an earlier step, and one of that step's `gives`."""
    gives: tuple[int, ...]
    read: str | None
    """Unless it is the last: what its first output must be for the next step to hold."""
    result: Any


class Step:
    """A step of a variant. Its plan is loaded when it first runs."""

    def __init__(self, data: StepData, plan: CompiledPlan | None = None) -> None:
        self.data, self.plan = data._replace(sizes=SizeProgram._make(data.sizes)), plan
        self.symbols = frozenset(n for n, (is_symbol, _) in enumerate(data.pattern) if is_symbol)
        self._bound: LRUCache[Numbers, BoundPlan] = LRUCache(_MOST_SHAPES)

    def accepts(self, numbers: Numbers) -> bool:
        """Whether its guards hold."""
        if numbers in self._bound:
            return True
        for (is_symbol, value), number in zip(self.data.pattern, numbers, strict=True):
            if number < value if is_symbol else number != value:
                return False
        return all(self.data.sizes(numbers).shape(self.data.conditions))

    def bind(self, numbers: Numbers, store: PlanStore) -> BoundPlan | None:
        """Its plan at sizes that it accepts; None if the plan's files are gone or damaged."""
        if self.plan is None and self.data.plan is not None:
            self.plan = store.load(self.data.plan)
        if self.plan is None:
            return None
        return self._bound.lookup(numbers) or self._bound.put(
            numbers, BoundPlan(self.plan, numbers)
        )


class Variant(NamedTuple):
    steps: tuple[Step, ...]
    linked: frozenset[int]
    """The positions of the axes that the model declares dynamic."""
    is_ahead: bool


class _History:
    """The steps that this process has taken at one depth. It specializes as `TraceCache` does."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._first: Numbers | None = None
        self._dynamic = frozenset[int]()

    def symbolic(self, numbers: Numbers, linked: frozenset[int]) -> frozenset[int]:
        """The positions that a call with `numbers` wants symbolic."""
        taken = next((step for step in self._steps if step.accepts(numbers)), None)
        return taken.symbols if taken else self._changed(numbers, linked)

    def _changed(self, numbers: Numbers, linked: frozenset[int]) -> frozenset[int]:
        first = self._first or numbers
        dynamic = self._dynamic | {p for p, number in enumerate(numbers) if number != first[p]}
        return dynamic | linked if dynamic & linked else dynamic

    def note(self, step: Step, numbers: Numbers, linked: frozenset[int]) -> None:
        if not any(other.accepts(numbers) for other in self._steps):
            self._dynamic = self._changed(numbers, linked)
            self._first = self._first or numbers
            self._steps = [*self._steps[1 - _MOST_VARIANTS :], step]


class FlatValues:
    """The inputs of a stage, as a plan takes them."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.inputs: list[Storage] = []
        self.sizes: list[int] = []
        self.key: Any = tuple([flatten(value, self.inputs, self.sizes) for value in values])
        self.numbers = (*[length for x in self.inputs for length in x.shape], *self.sizes)


class Layout(NamedTuple):
    """A stage: the nodes from `start` to `stop`, and the tensors that cross its ends."""

    start: int
    stop: int
    inputs: tuple[Label, ...]
    outputs: tuple[Label, ...]
    last_uses: tuple[Label, ...]
    is_interpreted: bool


class Variants:
    """The variants of a stage for one signature."""

    def __init__(self, store: PlanStore, backend: Backend, starts_symbolic: bool) -> None:
        self._store, self._backend, self._starts_symbolic = store, backend, starts_symbolic
        self._variants: list[Variant] = []
        self._histories: dict[tuple[int, int], _History] = {}
        self._unbroken: LRUCache[Numbers, tuple[BoundPlan, Any, Sizes]] = LRUCache(_MOST_SHAPES)

    def add(self, variant: Variant, taken: Sequence[Numbers] = ()) -> None:
        """`taken` are the numbers of each step, if a call has just run it."""

        def rank(x: Variant) -> tuple[bool, int]:
            return not x.is_ahead, len(x.steps[-1].symbols) * x.is_ahead

        self._variants = sorted([variant, *self._variants[: _MOST_VARIANTS - 1]], key=rank)
        for depth, (step, numbers) in enumerate(zip(variant.steps, taken, strict=False)):
            self._history(depth, numbers).note(step, numbers, variant.linked)

    def _history(self, depth: int, numbers: Numbers) -> _History:
        return self._histories.setdefault((depth, len(numbers)), _History())

    def symbolic(self, depth: int, numbers: Numbers, linked: frozenset[int]) -> frozenset[int]:
        """The positions to make symbolic in a trace for `numbers`, after `depth` graph breaks."""
        wanted = self._history(depth, numbers).symbolic(numbers, linked)
        return wanted | linked if self._starts_symbolic else wanted

    def run(self, call: FlatValues, executes: bool = True) -> list[Any] | None:
        """The stage's outputs, or None if no variant serves. Or only readies the last plan."""
        if executes and (found := self._unbroken.lookup(call.numbers)):
            COUNTERS.cache_hits += 1
            return _result(found[1], found[0](call.inputs), call.inputs, found[2])
        done: dict[Hashable, list[Storage]] = {}
        for variant in self._variants:
            if (results := self._follow(variant, call, executes, done)) is not None:
                return results
        return None

    def only_plan(self, call: FlatValues) -> BoundPlan | None:
        """The plan that has run `call` before, if it alone gives the stage's outputs."""
        found = self._unbroken.lookup(call.numbers)
        is_flat = found and found[1] == tuple((OUTPUT, n) for n in range(len(found[0].outputs)))
        are_tensors = all(key is not None and type(key[0]) is int for key in call.key)
        return found[0] if found and is_flat and are_tensors else None

    def _follow(
        self,
        variant: Variant,
        call: FlatValues,
        executes: bool,
        done: dict[Hashable, list[Storage]],
    ) -> list[Any] | None:
        """`done` has the outputs of the plans that other variants have run for this call."""
        numbers, path, known = call.numbers, tuple[Any, ...](), 0
        handed: dict[tuple[int, int], Storage] = {}
        for depth, step in enumerate(variant.steps):
            if not (
                step.accepts(numbers) and self._is_wanted(variant, depth, call, numbers, known)
            ):
                return None
            if (plan := step.bind(numbers, self._store)) is None:
                self._variants = [other for other in self._variants if other is not variant]
                return None
            self._history(depth, numbers).note(step, numbers, variant.linked)
            inputs = [*call.inputs, *map(handed.__getitem__, step.data.takes)]
            if step.data.read is None:
                break
            if (path := (*path, step.data.plan or step.plan)) not in done:
                done[path] = plan(inputs)
            value, *given = done[path]
            handed.update(zip([(depth, n) for n in step.data.gives], given, strict=True))
            elements = tuple(self._backend.read(value).reshape(-1).tolist())
            if repr(len(elements) if is_integer(value.dtype) else elements) != step.data.read:
                return None
            known, numbers = len(numbers), numbers + elements * is_integer(value.dtype)
        assert plan is not None
        sizes = step.data.sizes(numbers)
        if not depth:
            self._unbroken.put(numbers, (plan, step.data.result, sizes))
        COUNTERS.cache_hits += executes
        return _result(step.data.result, plan(inputs), call.inputs, sizes) if executes else []

    def _is_wanted(
        self, variant: Variant, depth: int, call: FlatValues, numbers: Numbers, known: int
    ) -> bool:
        """Whether a trace would make the same numbers symbolic, after the first `known`."""
        if variant.is_ahead:
            return True
        axes = len(call.numbers) - len(call.sizes)
        wanted = self.symbolic(depth, numbers, variant.linked)
        possible = {p for p in wanted if p >= known and numbers[p] >= (p < axes)}
        return possible == {p for p in variant.steps[depth].symbols if p >= known}


def _result(items: Any, outputs: list[Storage], inputs: list[Storage], sizes: Sizes) -> list[Any]:
    def value(kind: int, content: Any) -> Any:
        if kind == LIST:
            return _result(content, outputs, inputs, sizes)
        if kind == SHAPE:
            return ShapeTensor(as_dtype(content[0]), content[1], sizes.shape(content[2]))
        return (outputs if kind == OUTPUT else inputs)[content]

    return [item and value(*item) for item in items]
