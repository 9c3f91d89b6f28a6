"""A function's result and its gradients as one call, in jitnet and in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import jitnet as jn


def jitnet_step(op: Callable, wanted: Sequence[int], precision: int | str = 32) -> Callable:
    """The result and the `wanted` gradients, from the result's own gradient and the operands."""

    def step(cotangent, *operands):
        if not wanted:
            return [op(*operands)]
        results = []

        def loss(*given):
            results.append(op(*given))
            return (results[0] * cotangent).sum()

        gradients = jn.grad(loss, wanted)(*operands)
        return [*results, *gradients]

    return jn.jit(step, precision)


def torch_step(twin: Callable, wanted: Sequence[int], cotangent: Any, *operands: Any) -> list:
    """The same in PyTorch."""
    given = [x.detach().requires_grad_() if n in wanted else x for n, x in enumerate(operands)]
    result = twin(*given)
    gradients = torch.autograd.grad(result, [given[n] for n in wanted], cotangent) if wanted else ()
    return [result.detach(), *gradients]
