"""jitnet's ops as differentiable PyTorch functions. No other module imports torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from jitnet.eager.autograd.tape import Edge, TapeNode, recording
from jitnet.eager.interop.importing import from_dlpack
from jitnet.eager.jit.decorator import Jit
from jitnet.eager.jit.dispatch import Op
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import DTypeError, GradientError, TraceError
from jitnet.utils import pytree

__all__ = ["wrap"]


def wrap(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, or any function of jitnet's tensors, as one that takes and gives torch's.

    It runs where its operands are, on their own memory if they are contiguous, and torch's
    autograd goes through it by the derived gradient.
    """
    run = op if isinstance(op, Op) else Jit(op)

    @functools.wraps(op, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing() or get_proxy_mode() is not None:
            raise TraceError(
                "torch's tracers cannot record a wrapped op, and would keep this call's result "
                "as a constant: use torch.compile, or call the op outside the traced part"
            )
        operands, records = _leaves((args, kwargs), torch.Tensor), torch.is_grad_enabled()
        inputs = [
            Variable(_borrowed(x)) if records and x.requires_grad else _borrowed(x)
            for x in operands
        ]
        args, kwargs = _replaced((args, kwargs), torch.Tensor, inputs)
        with recording(records):
            result = run(*args, **kwargs)
        outputs = _Recorded.apply(inputs, _leaves(result, Tensor), *operands)
        return _replaced(result, Tensor, outputs)

    return wrapped


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """The node on torch's tape for a call that is on jitnet's."""

    @staticmethod
    def forward(context: Any, inputs: list[Tensor], outputs: list[Tensor], *operands: Any) -> Any:
        context.inputs, context.outputs = inputs, [x._edge for x in outputs]
        context.save_for_backward(*operands)
        context.set_materialize_grads(False)
        results = tuple(map(torch.from_dlpack, outputs))
        pairs = zip(results, outputs, strict=True)
        context.mark_non_differentiable(*(result for result, x in pairs if not x.requires_grad))
        return results

    @staticmethod
    def backward(context: Any, *seeds: Any) -> Any:
        _ = context.saved_tensors  # torch raises here if an operand has been written to since
        if torch.is_grad_enabled():
            raise GradientError("a wrapped op has first derivatives only, so no create_graph=True")
        pairs = zip(context.outputs, seeds, strict=True)
        _backward({edge: _borrowed(seed) for edge, seed in pairs if edge and seed is not None})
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


def _borrowed(x: Any) -> Tensor:
    """A tensor over the memory of `x`. The tape keeps no copy, since torch watches for writes."""
    if x.is_complex():
        raise DTypeError(f"a wrapped op takes real tensors, not {x.dtype}; use torch.view_as_real")
    x = x.detach().contiguous()
    shared = from_dlpack(x)
    return Tensor(shared._storage(), shared.device)


def _leaves(tree: Any, kind: type) -> Sequence[Any]:
    return [leaf for leaf in pytree.flatten(tree)[0] if isinstance(leaf, kind)]


def _replaced(tree: Any, kind: type, others: Iterable[Any]) -> Any:
    """`tree` with `others` in place of its leaves of one kind."""
    pending = iter(others)
    return pytree.map_leaves(lambda leaf: next(pending) if isinstance(leaf, kind) else leaf, tree)
