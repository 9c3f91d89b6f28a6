"""Applies a call's side effects after it has run: its node on the tape, and its writes."""

from __future__ import annotations

from typing import Any

from jitnet.eager.autograd.record import record, refuse_gradient
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.observation import resolved
from jitnet.eager.jit.commits import commit
from jitnet.eager.jit.compiled import Run
from jitnet.eager.jit.entries import Output
from jitnet.runtime.devices import backend_of


def finish(run: Run, operands: list[Any], device: str) -> Any:
    """Record a call that has run, commit its writes, and return its result."""
    entry, executable, guarded, outputs = run
    plan, num_results = executable.plan, sum(type(leaf) is Output for leaf in entry.leaves)
    results = [TensorBase._concrete(output, device) for output in outputs[:num_results]]
    if plan.can_fail and (entry.writes or entry.assignments or entry.actions):
        plan.backend.check()  # a step that raises must commit nothing
    if pullback := entry.lowered.pullback:
        inputs = [*operands, *resolved(entry.lowered.captured, guarded)]
        record(pullback, executable.sizes.numbers or (), inputs, results)
    for position, reason in entry.refusals.items():
        refuse_gradient(results[position], reason)
    writes = []
    for variable, field, source in entry.writes:
        storage = outputs[source.number] if source else None
        if source and variable.device != device:  # such as the random state, which stays on the CPU
            storage = backend_of(variable.device).write(plan.backend.read(storage))
        writes.append((variable, field, storage))
    commit(writes)
    result = entry.result(executable.sizes, results)
    if entry.assignments:
        result, values = result
        for assignment in entry.assignments:
            assignment.apply(guarded, values)
    for action in entry.actions:
        action()
    return result
