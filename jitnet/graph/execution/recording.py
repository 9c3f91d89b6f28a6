"""Turns the traces that a call has taken into a variant of plain data, and saves its plans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.compiler.ir.expr import Expr, Symbol, const
from jitnet.eager.jit.compiled import Stage
from jitnet.eager.jit.entries import CacheEntry, Output
from jitnet.graph.caching.runs import ModelPlans
from jitnet.graph.caching.stages import INPUT, LIST, OUTPUT, SHAPE, Step, StepData, Variant
from jitnet.graph.ir.values import ShapeTensor
from jitnet.runtime.flattening import SizeCompiler
from jitnet.runtime.plan import Plan
from jitnet.utils import locks, pytree


@dataclass(frozen=True)
class Passed:
    """An output that is the operand `number` itself."""

    number: int


def save(plans: ModelPlans, plan: Plan) -> str | None:
    """Saves `plan`, lowered again if it is being compiled ahead for other hardware."""
    if plans.ahead not in (None, plan.backend):
        assert plans.ahead is not None
        with locks.TRACE:
            plan = Plan(plan.graph, plans.ahead)
    return plans.save(plan.parts())


def variant_of(stages: Sequence[Stage], plans: ModelPlans) -> Variant | None:
    """The variant that repeats `stages`; None if they depend on more than their operands."""
    if not all(_is_pure(stage.entry) for stage in stages):
        plans.is_complete = False
        return None
    reads = [*(repr(stage.cache.read_back[-1]) for stage in stages[1:]), None]
    steps = tuple(_step(x.entry, read, plans) for x, read in zip(stages, reads, strict=True))
    return Variant(steps, stages[0].cache.signature.linked, plans.ahead is not None)


def _is_pure(entry: CacheEntry) -> bool:
    lowered = entry.lowered
    outside = entry.guard or entry.watches or lowered.captured or lowered.callbacks
    return not (outside or entry.has_effects)


def _step(entry: CacheEntry, read: str | None, plans: ModelPlans) -> Step:
    lowered, sizes = entry.lowered, SizeCompiler()
    pattern = [(True, x.low) if isinstance(x, Symbol) else (False, x.value) for x in entry.sizes]
    conditions = sizes.shape(entry.conditions)
    result = None if read else _items(pytree.unflatten(entry.structure, entry.leaves), sizes)
    handed = tuple(lowered.takes), tuple(lowered.gives)
    name = save(plans, lowered.plan)
    data = StepData(name, tuple(pattern), sizes.program(), conditions, *handed, read, result)
    return Step(data, lowered.plan.compile())


def _items(values: Sequence[Any], sizes: SizeCompiler) -> tuple[Any, ...]:
    def item(value: Any) -> Any:
        match value:
            case Output(number):
                return OUTPUT, number
            case Passed(number):
                return INPUT, number
            case ShapeTensor(dtype, shape, numbers):
                positions = sizes.shape(x if isinstance(x, Expr) else const(x) for x in numbers)
                return SHAPE, (dtype.name, shape, positions)
        return None if value is None else (LIST, _items(value, sizes))

    return tuple(map(item, values))
