"""Putting a call that has just run on the tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitnet.backends.protocol import Storage
from jitnet.compiler.dtypes import is_float
from jitnet.eager.base import TensorBase
from jitnet.eager.pullbacks import Pullback, storage_of
from jitnet.eager.tape import Entry, Made
from jitnet.errors import GradientError


def record(
    pullback: Pullback, numbers: Sequence[int], owners: Sequence[Any], results: Sequence[TensorBase]
) -> None:
    """Makes `results` lead back to `owners`: the tensors and arrays behind the call's inputs."""
    backend = pullback.backend
    saved = [_kept(owner, storage_of(owner, backend)) for owner in owners]
    versions = {n: (owners[n], owners[n].version) for n in pullback.tracked if not owners[n]._made}

    def pull(seeds: dict[int, Storage]) -> list[Storage | None]:
        backward, binding = pullback.bind(numbers, tuple(sorted(seeds)))
        for n, (variable, version) in versions.items():
            if n in backward.needed and variable.version != version:
                raise overwritten(variable)
        captured = [storage_of(owner, backend) for owner in backward.captured]
        found = binding([*saved, *(seeds[n] for n in backward.seeded), *captured])
        by_input = dict(zip(backward.reached, found, strict=True))
        return [by_input.get(n) for n in pullback.tracked]

    parents = [owners[n]._made or owners[n] for n in pullback.tracked]
    entry = Entry(pull, parents, results[0].device)
    for number, result in enumerate(results):
        if is_float(result.dtype):
            result._made, result._tracked = Made(entry, number), True


def _kept(owner: Any, storage: Storage) -> Storage:
    """`storage`, or a copy where someone else may write to it before backward runs."""
    return storage if isinstance(owner, TensorBase) and not owner._shared else storage.copy()


def overwritten(variable: TensorBase) -> GradientError:
    """The error for a variable that was assigned to too early."""
    return GradientError(
        f"backward needs the value that a variable of shape {variable.shape} had, but it has been "
        "overwritten since; call backward() before assign() or the optimizer's step()"
    )
