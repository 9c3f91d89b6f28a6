"""The end of a call that does more than give tensors: its entry on the tape, and its writes."""

from __future__ import annotations

from typing import Any

from jitnet.backends.protocol import Storage
from jitnet.eager.autograd.record import record, refuse_gradient
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.observation import resolved
from jitnet.eager.jit.cache_key import Arguments
from jitnet.eager.jit.commits import commit
from jitnet.eager.jit.entries import Objects, Result, Variant, assemble
from jitnet.runtime.devices import backend_of
from jitnet.runtime.plan import Executable


def finish(
    variant: Variant,
    binding: Executable,
    call: Arguments,
    outputs: list[Storage],
    found: Objects,
    device: str,
) -> Any:
    """Records a call that has run, stores what it wrote, and gives its result."""
    count, backend = sum(type(leaf) is Result for leaf in variant.leaves), variant.plan.backend
    results = [TensorBase._concrete(output, device) for output in outputs[:count]]
    if variant.plan.can_fail and (variant.writes or variant.assignments or variant.actions):
        backend.check()  # a step that raises must commit nothing
    if pullback := variant.compiled.pullback:
        owners = [*call.operands, *resolved(variant.compiled.captured, found)]
        record(pullback, binding.sizes.numbers or (), owners, results)
    for number, reason in variant.refusals.items():
        refuse_gradient(results[number], reason)
    writes = []
    for variable, field, source in variant.writes:
        storage = source and outputs[source.number]
        if source and variable.device != device:  # such as the random state, which stays on the CPU
            storage = backend_of(variable.device).write(backend.read(storage))
        writes.append((variable, field, storage))
    commit(writes)
    result = assemble(variant, binding, results)
    if variant.assignments:
        result, values = result
        for assignment in variant.assignments:
            assignment.apply(found, values)
    for action in variant.actions:
        action()
    return result
