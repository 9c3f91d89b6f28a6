"""Applies a call's side effects: its writes, as one transaction, and its node on the tape."""

from __future__ import annotations

from typing import Any

from jitnet.backends.cancellation import DeferredSignals
from jitnet.backends.protocol import Storage
from jitnet.eager.autograd.record import record, refuse_gradient
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.observation import resolved
from jitnet.eager.jit.claims import Claim, settle
from jitnet.eager.jit.commits import Timestamp, commit, has_conflict
from jitnet.eager.jit.compiled import Run
from jitnet.eager.jit.entries import Output
from jitnet.eager.jit.graph_breaks import WithCallbacks
from jitnet.runtime.devices import backend_of
from jitnet.runtime.plan import Executable
from jitnet.utils import locks

CONFLICT = object()
"""The result of a step that must run again, since another thread wrote to its Variables first."""


def transact(run: Run, operands: list[Any], device: str, began: Timestamp) -> Any:
    """`finish` for a call that writes to Variables, and that read them at `began` or later."""
    entry, executable, _, _, inputs, _ = run
    variables = [operands[x] if type(x) is int else x for x, _, _ in entry.writes]
    if inputs is None:
        with locks.STATE:
            if _is_stale(run, variables, began):
                return CONFLICT
            return finish(run, operands, device, variables)
    if isinstance(executable, WithCallbacks):
        inputs[:] = executable.last_inputs(inputs)
    with DeferredSignals():
        with locks.STATE:
            if _is_stale(run, variables, began):
                return CONFLICT
            claim = Claim(variables)
        try:
            recycled = _take_memory(claim, run, variables, inputs, device)
            run = run._replace(outputs=Executable.__call__(executable, inputs, recycled))
            if executable.plan.may_fail_later:  # it has passed its donated inputs on unchanged
                executable.plan.backend.check()
            commit(_writes(run, variables, device))
        finally:
            claim.release()
        return _result(run, _results(run, operands, device))


def _take_memory(
    claim: Claim, run: Run, variables: list[Any], inputs: list[Storage], device: str
) -> dict[int, Storage]:
    """Takes the donated inputs, and returns the old gradients that the new ones can overwrite."""
    plan, recycled = run.executable.plan, {}
    for variable, (_, field, output) in zip(variables, run.entry.writes, strict=True):
        number = output.number if output and variable.device == device else None
        if number in plan.in_place:
            claim.take(variable, inputs, plan.in_place[number])
        elif field == "grad" and number in plan.outputs_after_commit:
            recycled[number] = claim.take_gradient(variable)
    return {number: storage for number, storage in recycled.items() if storage is not None}


def _is_stale(run: Run, variables: list[Any], began: Timestamp) -> bool:
    settle(variables)
    return not run.entry.lowered.callbacks and has_conflict(variables, began)


def finish(run: Run, operands: list[Any], device: str, variables: list[Any]) -> Any:
    """Record a call that has run, commit its writes to `variables`, and return its result."""
    entry, plan = run.entry, run.executable.plan
    if plan.may_fail_later and (entry.writes or entry.assignments or entry.actions):
        plan.backend.check()  # a step that raises must commit nothing
    results = _results(run, operands, device)
    commit(_writes(run, variables, device))
    return _result(run, results)


def _results(run: Run, operands: list[Any], device: str) -> list[TensorBase]:
    """The tensors that the function returns, linked to the tape."""
    entry, executable, guarded, outputs, _, _ = run
    count = sum(type(leaf) is Output for leaf in entry.leaves)
    results = [TensorBase._concrete(output, device) for output in outputs[:count]]
    if pullback := entry.lowered.pullback:
        inputs = [*operands, *resolved(entry.lowered.captured, guarded)]
        record(pullback, executable.sizes.numbers or (), inputs, results)
    for position, reason in entry.refusals.items():
        refuse_gradient(results[position], reason)
    return results


def _writes(run: Run, variables: list[Any], device: str) -> list[tuple[Any, str, Storage | None]]:
    writes = []
    for variable, (_, field, source) in zip(variables, run.entry.writes, strict=True):
        storage = run.outputs[source.number] if source else None
        if source and variable.device != device:  # such as the random state, which stays on the CPU
            storage = backend_of(variable.device).write(run.executable.plan.backend.read(storage))
        writes.append((variable, field, storage))
    return writes


def _result(run: Run, results: list[TensorBase]) -> Any:
    """The function's result, once its effects on Python's state have been repeated."""
    entry = run.entry
    result = entry.result(run.executable.sizes, results)
    if entry.assignments:
        result, values = result
        for assignment in entry.assignments:
            assignment.apply(run.found, values)
    for action in entry.actions:
        action()
    return result
