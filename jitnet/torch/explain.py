"""`jn.explain` for what `torch.compile` returns: the kernels and the fallbacks that a call runs."""

from __future__ import annotations

from typing import Any

import torch

from jitnet.eager.jit.explain import FRONT_ENDS, ForeignCall, Step

OPEN: list[list[Step]] = []
"""The steps so far of each call that is being explained."""


class Fallback:
    """A node that runs in torch."""

    def __init__(self, node: Any, reason: str) -> None:
        self._target = node.target
        self._step = ForeignCall(str(node.target), "torch", reason, (node.name,))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for steps in OPEN:
            steps.append(self._step)
        return self._target(*args, **kwargs)


def _steps(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Step] | None:
    """Only a call tells which graphs Dynamo captures, so `f` is run."""
    if not (isinstance(f, torch.nn.Module) or hasattr(f, "_torchdynamo_orig_callable")):
        return None
    OPEN.append(steps := list[Step]())
    try:
        f(*args, **kwargs)
    finally:
        OPEN[:] = [other for other in OPEN if other is not steps]
    return steps


FRONT_ENDS.append(_steps)
