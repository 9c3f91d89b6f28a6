"""A model's saved plans on one device, and running them without the model's graph.

The index has these records:

    "run", RUN                      the feeds, the fetches and the length of an executor
    "layout", RUN                   each of its stages
    "variant", RUN, layout, types   each compiled variant of a stage
    "branches", feeds, fetches      the flags, and the conditions that they decide
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jitnet.backends import cancellation
from jitnet.backends.protocol import Backend
from jitnet.compiler.ir.dtypes import TYPE_NAMES, Array, as_dtype
from jitnet.graph.caching.stages import FlatValues, Label, Layout, Step, StepData, Variant, Variants
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.values import owned
from jitnet.runtime import plan_cache
from jitnet.runtime.compiled_plan import BoundPlan, PlanParts
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks
from jitnet.utils.lru import LRUCache

_Names = tuple[str, ...]
_Run = Callable[[Mapping[str, Array]], dict[str, Any] | None]
_MOST_RUNS = 32
_MOST_SHAPES = 256


def encode_info(info: TensorInfo) -> tuple[Any, ...]:
    """A declaration as plain data."""
    dtype = None if info.dtype is None else info.dtype.name
    return info.name, dtype, info.shape, info.sequence, info.optional


def decode_info(fields: tuple[Any, ...]) -> TensorInfo:
    """The inverse of `encode_info`."""
    name, dtype, *rest = fields
    return TensorInfo(name, dtype and (as_dtype if dtype in TYPE_NAMES else np.dtype)(dtype), *rest)


def run_key(fed: Iterable[str], fetched: Iterable[str], taken: tuple[bool, ...] = ()) -> Any:
    """Names the executor from `fed` to `fetched`, for the ways that large If nodes have `taken`."""
    names = tuple(sorted(map(str, fed))), tuple(dict.fromkeys(map(str, fetched)))
    return *names, taken


class ModelPlans:
    """The plans of a model with its file's weights, on one device."""

    def __init__(
        self,
        index: plan_cache.Index,
        backend: Backend,
        outputs: _Names,
        starts_symbolic: bool,
        ahead: Backend | None,
    ) -> None:
        self.index, self.backend, self.outputs = index, backend, outputs
        self.starts_symbolic, self.ahead = starts_symbolic, ahead
        self.store = plan_cache.PlanStore(backend)
        self.is_complete = True
        """Whether all that this process has compiled has been saved."""
        self._executors = weakref.WeakValueDictionary[Hashable, SavedExecutor]()
        self._runs: LRUCache[Hashable, _Run] = LRUCache(_MOST_RUNS)
        self._siblings = [name for (name,) in index.get("plans")]

    def executor(self, key: Hashable) -> SavedExecutor:
        """The stages of the executor `key`."""
        return self._executors.get(key) or self._executors.setdefault(key, SavedExecutor(self, key))

    def save(self, parts: PlanParts) -> str | None:
        """Saves a plan, and returns its name if that has worked."""
        with locks.COMPILE:
            self.store.learn(self._siblings)
            self._siblings = []
            name = self.store.save(parts) if plan_cache.is_enabled() else None
        if name and parts.constants:
            with locks.RECORD:
                self.index.add(("plans",), (name,))
        self.is_complete &= name is not None
        return name

    def record(self, key: tuple[Any, ...], record: Any, flushes: bool = True) -> None:
        """Adds a record to the index. One that is of no use alone need not be flushed yet."""
        with locks.RECORD:
            is_added = plan_cache.is_enabled() and self.index.add(key, record)
            self.is_complete &= is_added and (not flushes or self.index.flush())

    def run(self, inputs: Mapping[str, Any], fetched: _Names | None) -> dict[str, Any] | None:
        """The fetches, if saved plans compute them from these very arrays. Otherwise None."""
        for value in inputs.values():
            if type(value) is not np.ndarray:
                return None
        if (run := self._runs.lookup(key := (tuple(inputs), fetched))) is None:
            if any(type(name) is not str for name in (*inputs, *(fetched or ()))):
                return None
            run = self._runs.put(
                key, self._run(key[0], self.outputs if fetched is None else fetched)
            )
        return run(inputs)

    def _run(self, fed: _Names, fetched: _Names) -> _Run:
        key = run_key(fed, fetched)
        for flags, conditions in self.index.get("branches", key):
            return _Branches(self, fed, fetched, flags, conditions)
        return _SavedRun(self, fed, key)


class SavedStage:
    """The variants of one stage, by the types of its inputs."""

    def __init__(self, plans: ModelPlans, executor: Hashable, layout: Layout) -> None:
        self.plans, self.layout, self._executor = plans, layout, executor
        self._variants: dict[Hashable, Variants] = {}

    def _key(self, call: FlatValues) -> tuple[Any, ...]:
        return "variant", self._executor, tuple(self.layout), repr(call.key)

    def variants(self, call: FlatValues) -> Variants:
        """Those for the types of `call`."""
        if (variants := self._variants.get(call.key)) is None:
            plans = self.plans
            variants = Variants(plans.store, plans.backend, plans.starts_symbolic)
            for steps, linked, is_ahead in plans.index.get(*self._key(call)):
                chain = tuple(Step(StepData._make(step)) for step in steps)
                variants.add(Variant(chain, frozenset(linked), is_ahead))
            variants = self._variants.setdefault(call.key, variants)
        return variants

    def record(self, call: FlatValues | None = None, variant: Variant | None = None) -> None:
        """Saves the stage's layout, and a variant whose plans have all been saved."""
        key = "layout", self._executor, self.layout.start
        self.plans.record(key, self.layout, flushes=variant is None)
        if call and variant and all(step.data.plan for step in variant.steps):
            steps = [step.data for step in variant.steps]
            self.plans.record(self._key(call), (steps, sorted(variant.linked), variant.is_ahead))


class SavedExecutor:
    """The stages into which one graph has been split, for one set of feeds and fetches."""

    def __init__(self, plans: ModelPlans, key: Hashable) -> None:
        self.plans, self.key = plans, key
        self._stages: dict[Layout, SavedStage] = {}

    def stage(self, layout: Layout) -> SavedStage:
        """The stage with this layout."""
        return self._stages.setdefault(layout, SavedStage(self.plans, self.key, layout))

    def stages(self) -> list[SavedStage]:
        """The saved stages in order, as far as they have no gap."""
        found, position = list[SavedStage](), 0
        while layouts := self.plans.index.get("layout", self.key, position):
            found.append(self.stage(Layout._make(layouts[-1])))
            position = found[-1].layout.stop
        return found

    def describe(
        self, infos: Iterable[TensorInfo], absent: _Names, fetches: Sequence[Label], length: int
    ) -> None:
        """Saves what running it takes besides its stages. `absent` are the optionals not fed."""
        declared = sorted(map(encode_info, infos), key=repr)
        self.plans.record(("run", self.key), (declared, absent, fetches, length), flushes=False)


class _SavedRun:
    """Runs an executor's stages, as long as each has a variant for its inputs."""

    def __init__(self, plans: ModelPlans, fed: _Names, key: Any) -> None:
        self._backend, self._names, self._stages = plans.backend, key[1], list[SavedStage]()
        self._fast: LRUCache[Hashable, BoundPlan] = LRUCache(_MOST_SHAPES)
        self._executor = plans.executor(key)  # a parsed model carries on with it
        for infos, self._absent, self._fetches, length in plans.index.get("run", key):
            declared = {info.name: info for info in map(decode_info, infos)}
            self._infos, stages = [declared[name] for name in fed], self._executor.stages()
            is_whole = stages and stages[-1].layout.stop == length
            if is_whole and not any(stage.layout.is_interpreted for stage in stages):
                self._stages = stages

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Any] | None:
        backend, key = self._backend, tuple([(x.shape, x.dtype) for x in inputs.values()])
        if (plan := self._fast.get(key)) is not None:
            COUNTERS.cache_hits += 1
            fed: Any = self._stages[0].layout.inputs
            outputs = plan([backend.write(inputs[name]) for name in fed])
            return dict(zip(self._names, map(backend.read, outputs), strict=True))
        if not (self._stages and all(map(_is_as_declared, self._infos, inputs.values()))):
            return None
        values: dict[Label, Any] = {name: backend.write(x) for name, x in inputs.items()}
        kept = [*inputs.values(), *values.values()]
        values.update(dict.fromkeys(self._absent))
        for stage in self._stages:
            cancellation.check()
            call = FlatValues([values[label] for label in stage.layout.inputs])
            if (results := stage.variants(call).run(call)) is None:
                return None
            values.update(zip(stage.layout.outputs, results, strict=True))
            for label in stage.layout.last_uses:
                del values[label]
        is_all = len(self._stages) == 1 and stage.layout.outputs == self._fetches
        if is_all and (plan := stage.variants(call).only_plan(call)):
            self._fast.put(key, plan)
        results = owned([values[x] for x in self._fetches], {*map(id, kept)}, backend.read, backend)
        return dict(zip(self._names, results or (), strict=True))


def _is_as_declared(info: TensorInfo, value: Array) -> bool:
    if info.sequence or info.dtype is None or value.dtype != info.dtype or value.dtype.hasobject:
        return False
    if not info.shape:
        return True
    pairs = zip(info.shape, value.shape, strict=False)
    return len(info.shape) == value.ndim and all(a == b for a, b in pairs if isinstance(a, int))


class _Branches:
    """Picks the executor for the way that a model's flags send its large If nodes."""

    def __init__(
        self, plans: ModelPlans, fed: _Names, fetched: _Names, flags: _Names, conditions: _Names
    ) -> None:
        self._plans, self._fed, self._fetched = plans, fed, fetched
        self._flags, self._conditions = flags, conditions
        self._decide = _SavedRun(plans, flags, run_key(flags, conditions))
        self._chosen: LRUCache[Hashable, _SavedRun] = LRUCache(_MOST_SHAPES)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Any] | None:
        key: tuple[Any, ...] = ()
        for name in self._flags:
            if (flag := inputs[name]).size != 1:
                return None
            key += flag.dtype, flag.shape, flag.tobytes()
        if (run := self._chosen.lookup(key)) is None:
            flags = {name: inputs[name] for name in self._flags}
            values = flags if flags.keys() >= {*self._conditions} else self._decide(flags)
            if values is None or any(values[name].size != 1 for name in self._conditions):
                return None
            taken = tuple(bool(values[name].item()) for name in self._conditions)
            run = _SavedRun(self._plans, self._fed, run_key(self._fed, self._fetched, taken))
            self._chosen.put(key, run)
        return run(inputs)
