"""A decoder's programs: loaded from the plan cache if they are there, and otherwise traced."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from jitnet.backends.protocol import Storage
from jitnet.graph.caching.runs import ModelPlans
from jitnet.runtime import profiling
from jitnet.runtime.compiled_plan import BoundPlan, CompiledPlan
from jitnet.runtime.sizes import SizeProgram
from jitnet.utils.lazy import LazyModule
from jitnet.utils.lru import LRUCache

if TYPE_CHECKING:
    from jitnet.eager import tensors
    from jitnet.graph.decoding import sampling
    from jitnet.graph.decoding.programs import Program, Source
    from jitnet.graph.execution import recording
    from jitnet.runtime.plan import Executable
else:
    tensors = LazyModule("jitnet.eager.tensors")
    sampling = LazyModule("jitnet.graph.decoding.sampling")
    recording = LazyModule("jitnet.graph.execution.recording")

_MOST_EXECUTABLES = 64


class Traits(NamedTuple):
    """What a decoder must know of its model and its device between plans."""

    batch: int | None
    tokens: int | None
    """The number of new tokens, if the file fixes it."""
    may_pad: bool
    block: int
    is_gpu: bool


class _Saved(NamedTuple):
    """A `Program` with no IR."""

    plan: str | CompiledPlan
    sizes: SizeProgram
    conditions: tuple[int, ...]
    room: tuple[int, int] | None


class Programs:
    """The plans of one decoder. `source` is called only once something must be traced."""

    def __init__(
        self, source: Callable[[], Source], plans: ModelPlans | None, options: Hashable, device: str
    ) -> None:
        self._make_source, self._plans, self._key = source, plans, ("decoder", options)
        self._device = device
        self._traced: dict[tuple[int, bool], list[Program]] = {}
        self._saved: dict[tuple[int, bool], list[_Saved]] = {}
        self._bound: LRUCache[tuple[Any, ...], Any] = LRUCache(_MOST_EXECUTABLES)
        self._choosers: dict[Hashable, BoundPlan] = {}
        if records := self._records("traits"):
            self.traits = Traits._make(records[-1])
        else:
            self.traits = Traits._make(self.source.traits())
            self._record(("traits",), self.traits)

    @cached_property
    def source(self) -> Source:
        """All that programs are made from."""
        return self._make_source()

    def _records(self, *key: Any) -> tuple[Any, ...]:
        return self._plans.index.get(*self._key, *key) if self._plans else ()

    def _record(self, key: tuple[Any, ...], record: Any) -> None:
        if self._plans:
            self._plans.record((*self._key, *key), record)

    def _numbers(self, count: int, start: int) -> tuple[int, int]:
        is_padded = count == 1 and self.traits.may_pad
        return count, start // self.traits.block + 1 if is_padded else start

    def plan(self, batch: int, count: int, start: int) -> BoundPlan:
        """The plan that appends `count` tokens to `start` cached ones."""
        if self._plans is None or profiling.OPEN:
            return self.executable(batch, count, start)
        numbers = self._numbers(count, start)
        found: BoundPlan | None = self._bound.lookup((batch, numbers))
        return found or self._bound.put((batch, numbers), self._bind(self._plans, batch, numbers))

    def executable(self, batch: int, count: int, start: int) -> Executable:
        """The same with its IR, for a profile or `explain`."""
        numbers = self._numbers(count, start)
        executable: Executable | None = self._bound.lookup(key := (batch, numbers, "traced"))
        if executable is None:
            programs = self._traced.setdefault((batch, count == 1), [])
            if not (executable := next(filter(None, (x.bind(numbers) for x in programs)), None)):
                programs.append(self.source.program(batch, numbers))
                executable = programs[-1].bind(numbers)
            assert executable is not None
            self._bound.put(key, executable)
        return executable

    def _bind(self, plans: ModelPlans, batch: int, numbers: tuple[int, int]) -> BoundPlan:
        if (kind := (batch, numbers[0] == 1)) not in self._saved:
            self._saved[kind] = [*map(_Saved._make, reversed(self._records(kind)))]
        for plan, sizes, conditions, room in self._saved[kind]:
            if all(SizeProgram._make(sizes)(numbers).shape(conditions)):
                compiled = plans.store.load(plan) if isinstance(plan, str) else plan
                if compiled is not None:
                    return BoundPlan(compiled, numbers, room)
        program = self.source.program(batch, numbers)
        compiled, rest = program.plan.compile(), (program.sizes, program.conditions, program.room)
        if name := recording.save(plans, program.plan):
            self._record((kind,), (name, *rest))
        self._saved[kind].insert(0, _Saved(compiled, *rest))
        return BoundPlan(compiled, numbers, program.room)

    def likeliest(self, logits: Storage) -> Storage:
        """The id of each row's greatest logit, as a column."""
        if self._plans is None or profiling.OPEN:
            return sampling.likeliest(tensors.Tensor(logits, self._device))._data
        if (plan := self._choosers.get(key := (logits.shape, logits.dtype))) is None:
            plan = self._choosers[key] = self._chooser(self._plans, logits)
        return plan([logits])[0]

    def _chooser(self, plans: ModelPlans, logits: Storage) -> BoundPlan:
        key = "likeliest", logits.shape, logits.dtype.name
        for name, numbers in self._records(*key):
            if compiled := plans.store.load(name):
                return BoundPlan(compiled, numbers)
        [(plan, sizes)] = sampling.likeliest._plans(tensors.Tensor(logits, self._device)).items()
        if name := recording.save(plans, plan):
            self._record(key, (name, sizes.numbers or ()))
        return BoundPlan(plan.compile(), sizes.numbers or ())
