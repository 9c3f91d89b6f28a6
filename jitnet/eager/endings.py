"""The end of a call that does more than give tensors: its entry on the tape, and its writes."""

from __future__ import annotations

from typing import Any

from jitnet.backends.protocol import Storage
from jitnet.eager.base import TensorBase
from jitnet.eager.commits import commit
from jitnet.eager.recording import record
from jitnet.eager.signatures import Arguments
from jitnet.eager.specialization import Result, Variant, assemble
from jitnet.runtime.plans import Binding
from jitnet.runtime.registry import backend_of


def finish(
    variant: Variant, binding: Binding, call: Arguments, outputs: list[Storage], device: str
) -> Any:
    """Records a call that has run, stores what it wrote to variables, and gives its result."""
    count, backend = sum(type(leaf) is Result for leaf in variant.leaves), variant.plan.backend
    results = [TensorBase._concrete(output, device) for output in outputs[:count]]
    if variant.plan.can_fail and (variant.writes or variant.actions):
        backend.check()  # a step that raises must commit nothing
    if variant.pullback:
        record(
            variant.pullback,
            binding.sizes.numbers or (),
            [*call.operands, *variant.captured],
            results,
        )
    writes = []
    for variable, field, source in variant.writes:
        storage = source and outputs[source.number]
        if source and variable.device != device:  # such as the random state, which stays on the CPU
            storage = backend_of(variable.device).write(backend.read(storage))
        writes.append((variable, field, storage))
    commit(writes)
    for action in variant.actions:
        action()
    return assemble(variant, binding, results)
