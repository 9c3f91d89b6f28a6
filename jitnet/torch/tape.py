"""An eager call of a wrapped op: one node on torch's tape, whose backward pass is on jitnet's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from jitnet.eager.autograd.tape import Edge, TapeNode, recording
from jitnet.eager.interop.importing import from_dlpack
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import DTypeError
from jitnet.utils import pytree

Pullback: TypeAlias = Callable[[list[Any], Sequence[bool], Sequence[Any]], list[Any]]
"""Maps operands, which of them need gradients, and cotangents to gradients that torch can see."""


def call(op: Callable[..., Any], args: Any, kwargs: Any, pullback: Pullback) -> Any:
    """Calls `op` on torch's tensors. `pullback` serves where a gradient is differentiated."""
    operands, records = leaves((args, kwargs), torch.Tensor), torch.is_grad_enabled()
    inputs = [
        Variable(borrowed(x)) if records and x.requires_grad else borrowed(x) for x in operands
    ]
    args, kwargs = _replaced((args, kwargs), torch.Tensor, inputs)
    with recording(records):
        result = op(*args, **kwargs)
    outputs = _Recorded.apply((inputs, pullback), leaves(result, Tensor), *operands)
    return _replaced(result, Tensor, outputs)


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """The node on torch's tape for a call that is on jitnet's."""

    @staticmethod
    def forward(context: Any, call: Any, outputs: list[Tensor], *operands: Any) -> Any:
        (context.inputs, context.pullback), context.outputs = call, [x._edge for x in outputs]
        context.save_for_backward(*operands)
        context.set_materialize_grads(False)
        results = tuple(map(torch.from_dlpack, outputs))
        pairs = zip(results, outputs, strict=True)
        context.mark_non_differentiable(*(result for result, x in pairs if not x.requires_grad))
        return results

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        operands = context.saved_tensors  # torch raises here if one has been written to since
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return None, None, *context.pullback([*operands], context.needs_input_grad[2:], seeds)
        pairs = zip(context.outputs, seeds, strict=True)
        _backward({edge: borrowed(seed) for edge, seed in pairs if edge and seed is not None})
        return None, None, *map(_taken_gradient, context.inputs)


def _backward(seeds: dict[Edge, Tensor]) -> None:
    """Run one backward pass from several outputs, through a dummy scalar root."""
    root = Tensor(np.zeros((), np.float32), "cpu")
    root._link(TapeNode(lambda _: list(seeds.values()), list(seeds), root.device))
    root.backward(retain_graph=True)  # whether there will be another pass is for torch to say


def _taken_gradient(x: Tensor) -> Any:
    if not isinstance(x, Variable) or x.grad is None:
        return None
    gradient, x.grad = x.grad, None
    return torch.from_dlpack(gradient)


def borrowed(x: Any) -> Tensor:
    """A tensor over the memory of `x`. The tape keeps no copy, since torch watches for writes."""
    if x.is_complex():
        raise DTypeError(f"a wrapped op takes real tensors, not {x.dtype}; use torch.view_as_real")
    x = x.detach().contiguous()
    shared = from_dlpack(x)
    return Tensor(shared._storage(), shared.device)


def leaves(tree: Any, kind: type) -> Sequence[Any]:
    """The leaves of one kind."""
    return [leaf for leaf in pytree.flatten(tree)[0] if isinstance(leaf, kind)]


def _replaced(tree: Any, kind: type, others: Iterable[Any]) -> Any:
    """`tree` with `others` in place of its leaves of one kind."""
    pending = iter(others)
    return pytree.map_leaves(lambda leaf: next(pending) if isinstance(leaf, kind) else leaf, tree)
