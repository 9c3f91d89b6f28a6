"""`CompiledFunction`: the one way in which ops, jitted functions and ONNX partitions are called.

A call goes through three caches: traces by signature, executables by size (both in `TraceCache`),
and kernels by digest (`runtime/kernel_cache.py`). The fast path indexes executables by the types
and shapes of the raw arguments, so that a repeated call skips the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jitnet.backends.protocol import Storage
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.autograd.vjp import storage_of
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.observation import resolved
from jitnet.eager.jit.entries import CacheEntry, Numbers, Objects, Output
from jitnet.eager.jit.programs import Handed
from jitnet.eager.jit.specialization import Signature, TraceCache
from jitnet.lang.values import Value
from jitnet.runtime.compiled_plan import BoundPlan
from jitnet.runtime.plan import Executable, Plans
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import pytree
from jitnet.utils.lru import LRUCache

_MOST_SIGNATURES = 512


class Call(Protocol):
    """The flattened arguments of one call."""

    key: Hashable
    """Equal for calls with the same signature."""
    inputs: list[Storage]
    numbers: Numbers
    roots: Sequence[Any]
    """The objects that guards on Python state start from."""

    def signature(self) -> Signature:
        """Describe the calls with this key. It is asked for once."""

    def trace(self, operands: list[Value], sizes: list[int]) -> Any:
        """Run the function on traced operands and size arguments."""


class Run(NamedTuple):
    """The last plan that a call took, and what it computed."""

    entry: CacheEntry
    executable: Executable
    found: Objects
    outputs: list[Storage]
    inputs: list[Storage] | None = None
    """If the plan overwrites inputs: those. It has not run yet, since it needs a `Claim`."""
    stages: Sequence[Stage] = ()
    """After graph breaks: all that the call has taken, this one included."""


@dataclass(slots=True)
class FastPath:
    """An executable that needs nothing but some of a call's arguments, and has no effects."""

    executable: BoundPlan
    structure: pytree.TreeDef
    """How the function's result holds the outputs."""
    check: Callable[[], Any] | None
    """Returns a tuple while the Python state is the same."""
    positions: Sequence[int] | None = None
    """The arguments that are its inputs, if not all in order."""

    def run(self, args: Sequence[Any]) -> list[Storage] | None:
        """The outputs for arguments with the `fast_path_key` that it was made for."""
        if self.check is not None and type(self.check()) is not tuple:
            return None
        COUNTERS.cache_hits += 1
        if self.positions is not None:
            args = [args[position] for position in self.positions]
        executable, tensor = self.executable, TensorBase._concrete
        write = executable.backend.write
        return executable([x._data if type(x) is tensor else write(np.asarray(x)) for x in args])


class Stage(NamedTuple):
    """A cache entry at the sizes and outside objects of one call."""

    cache: TraceCache
    numbers: Numbers
    entry: CacheEntry
    found: Objects


class CompiledFunction:
    """Traces, compiles and runs one function, through any graph breaks."""

    def __init__(self) -> None:
        self._caches: LRUCache[Hashable, TraceCache] = LRUCache(_MOST_SIGNATURES)

    def _cache(self, call: Call) -> TraceCache:
        if (cache := self._caches.lookup(call.key)) is None:
            for key, other in list(self._caches.items()) if call.roots else ():
                if other.entries and all(entry.is_dead for entry in other.entries):
                    self._caches.pop(key, None)  # with the Variables of a module that is gone
            cache = self._caches.put(call.key, TraceCache(call.signature()))
        return cache

    def run(self, call: Call, plans: Plans | None = None, last: str = "run") -> Run:
        """Run `call`, and add the plans that it takes to `plans`.

        The last plan is only compiled if `last` is "compile", and only lowered if it is "lower".
        """
        cache, numbers, roots = self._cache(call), call.numbers, call.roots
        stages: list[Stage] = []
        handed: dict[Handed, Storage] = {}
        while True:
            executable: Any
            for entry, executable in cache.executables.lookup(numbers) or ():  # noqa: B007
                if (found := entry.accept(*roots) if roots or entry.watches else ()) is not None:
                    COUNTERS.cache_hits += last == "run"
                    break
            else:
                entry, sizes, found = cache.entry(numbers, call.trace, roots)
                is_needed = last != "lower" or entry.continuations is not None
                executable = cache.bind(entry, sizes, numbers) if is_needed else None
            if stages:
                _hand_on(call, stages, entry.lowered.takes, handed)
            if entry.continuations is None:
                if plans is not None:
                    for stage in *stages, Stage(cache, numbers, entry, found):
                        plans |= dict.fromkeys(stage.entry.plans, ShapeEnv(stage.numbers))
                if entry.lowered.plan.in_place and last == "run":
                    return Run(entry, executable, found, [], _inputs(call, entry, found, handed))
                outputs = executable(_inputs(call, entry, found, handed)) if last == "run" else []
                if stages:
                    stages.append(Stage(cache, numbers, entry, found))
                return Run(entry, executable, found, outputs, None, stages)
            stages.append(Stage(cache, numbers, entry, found))
            value = _run_stage(call, stages, len(stages) - 1, executable, handed)
            cache, numbers = cache.continuation(entry, numbers, value)

    def only_stage(self, call: Call, run: Run) -> list[Stage]:
        """The stages of a `run` that had no graph break."""
        return [Stage(self._cache(call), call.numbers, run.entry, run.found)]

    def fast_path(self, call: Call, positions: Sequence[int] | None = None) -> FastPath | None:
        """The fast path for `call`, which has just run, if it is one plan with no effects."""
        for entry, executable in self._cache(call).executables.lookup(call.numbers) or ():
            if entry.accept(*call.roots) is None:
                continue
            needs_more = entry.watches or entry.lowered.captured or entry.continuations is not None
            if needs_more or entry.has_effects or any(type(x) is not Output for x in entry.leaves):
                return None
            if entry.guard is None:
                return FastPath(executable, entry.structure, None, positions)
            check = entry.accept if entry.lowered.folded else entry.guard.check
            return FastPath(executable, entry.structure, functools.partial(check, *call.roots))
        return None


def _inputs(
    call: Call, entry: CacheEntry, found: Objects, handed: dict[Handed, Storage]
) -> list[Storage]:
    lowered = entry.lowered
    if not (lowered.captured or lowered.takes):
        return call.inputs
    captured = [storage_of(x, lowered.plan.backend) for x in resolved(lowered.captured, found)]
    return [*call.inputs, *captured, *(handed[name] for name in lowered.takes)]


def _run_stage(
    call: Call,
    stages: list[Stage],
    number: int,
    executable: Executable,
    handed: dict[Handed, Storage],
) -> Storage:
    """Run the plan before a graph break. Keeps what it hands on, and returns the value to read."""
    _, _, entry, found = stages[number]
    value, *given = executable(_inputs(call, entry, found, handed))
    handed.update(zip([(number, n) for n in entry.lowered.gives], given, strict=True))
    return value


def _hand_on(
    call: Call, stages: list[Stage], wanted: list[Handed], handed: dict[Handed, Storage]
) -> None:
    """Have the earlier plans output the values `wanted` from now on, and run them again for those.

    What a continuation needs is known only once it has been traced, so this happens once for each.
    """
    for number, (cache, numbers, entry, found) in enumerate(stages):
        if gives := [n for stage, n in wanted if stage == number and (stage, n) not in handed]:
            entry = cache.relower(entry, found, gives)
            stages[number] = Stage(cache, numbers, entry, found)
            _run_stage(call, stages, number, cache.bind(entry, ShapeEnv(numbers), numbers), handed)
