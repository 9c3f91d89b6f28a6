"""`torch.ops.jitnet.call(operands, key)`, the custom op behind every wrapped op.

Its gradient and its batching rule are calls of the same op with a derived key, so they nest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from jitnet.eager.autograd.tape import recording
from jitnet.errors import TraceError
from jitnet.lang import Value
from jitnet.lang.scalars import as_index
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import tracing
from jitnet.torch import dtypes, functions, layouts, sizes
from jitnet.torch.memory import device_name
from jitnet.torch.tape import borrowed

_UNKNOWN_SIZE = 128  # stands for a size that depends on data
_EAGER_ONLY = (
    "this wrapped function {}, so it runs only eagerly and has first derivatives only; under "
    "torch.compile, put torch.compiler.disable around it"
)


def _run(operands: list[Any], key: str) -> list[Any]:
    with recording(False):
        results = functions.compiled(key)(*map(borrowed, operands))
    return [torch.from_dlpack(x) for x in results]


def infer(operands: list[Any], key: str) -> list[Any]:
    """Empty results, from a trace whose shape guards become torch's."""
    symints = {sizes.symbolic(n): n for x in operands for n in x.shape}
    symints.pop(None, None)
    numbers = [_UNKNOWN_SIZE if n.node.hint is None else n.node.hint for n in symints.values()]
    with tracing(numbers) as trace, recording(True):
        trace.device = device_name(operands[0].device)
        known = dict(zip(symints, sizes.symbols(numbers), strict=True))

        def traced(x: Any) -> Value:
            shape = [int(n) if (e := sizes.symbolic(n)) is None else known[e] for n in x.shape]
            return layouts.dense_operand(shape, range(x.ndim), dtypes.from_torch(x.dtype)).value

        try:
            results = functions.function_of(key)(*map(traced, operands))
        except GraphBreak:
            raise TraceError(_EAGER_ONLY.format("has a shape that depends on data")) from None
        if trace.leaves or trace.writes or trace.host_calls:
            raise TraceError(_EAGER_ONLY.format("uses jitnet's Variables or random numbers"))
        forms = [([*map(as_index, x.shape)], dtypes.to_torch(x.dtype)) for x in results]
    env = sizes.SymIntEnv(list(symints.values()))
    for condition in trace.guards.conditions:
        torch._check(env[condition])
    return [operands[0].new_empty(env.shape(shape), dtype=dtype) for shape, dtype in forms]


def _fake(operands: list[Any], key: str) -> list[Any]:
    kind, _, detail = functions.parse(key)
    if kind == "vjp":
        return [operands[n].new_empty(operands[n].shape) for n in detail[0]]
    return infer(operands, key)


def pullback(
    key: str, operands: Sequence[Any], needed: Sequence[bool], cotangents: Sequence[Any]
) -> list[Any]:
    """The gradient of each operand that is `needed`, or else None. It is differentiable."""
    wanted = tuple(n for n, is_needed in enumerate(needed) if is_needed)
    seeds = {n: x for n, x in enumerate(cotangents) if x is not None and x.is_floating_point()}
    derived = functions.key_of("vjp", key, (wanted, tuple(seeds)))
    found = dict(zip(wanted, apply([*operands, *seeds.values()], derived), strict=True))
    return [found.get(n) for n in range(len(operands))]


def _save(ctx: Any, inputs: tuple[list[Any], str], output: list[Any]) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.key = inputs[1]


def _backward(ctx: Any, cotangents: list[Any]) -> tuple[list[Any], None]:
    return pullback(ctx.key, ctx.saved_tensors, ctx.needs_input_grad[0], cotangents), None


def _batched(info: Any, axes: Any, operands: list[Any], key: str) -> tuple[list[Any], list[int]]:
    results = call(operands, functions.key_of("vmap", key, tuple(axes[0])))
    return results, [0] * len(results)


_definition = torch.library.custom_op(
    "jitnet::call", _run, mutates_args=(), schema="(Tensor[] operands, str key) -> Tensor[]"
)
_definition.register_fake(_fake)
_definition.register_autograd(_backward, setup_context=_save)
_definition.register_vmap(_batched)
call = torch.ops.jitnet.call.default


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """The op for `torch.func`, whose `grad` does not accept a custom op's own autograd rule."""

    generate_vmap_rule = True

    @staticmethod
    def forward(key: str, *operands: Any) -> tuple[Any, ...]:
        return tuple(call(list(operands), key))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _save(ctx, (list(inputs[1:]), inputs[0]), list(output))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *pullback(ctx.key, ctx.saved_tensors, ctx.needs_input_grad[1:], cotangents)


def apply(operands: list[Any], key: str) -> Sequence[Any]:
    """Calls the op, in the form that the active transforms accept."""
    if not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        return _Transformable.apply(key, *operands)  # type: ignore[no-any-return]
    return call(operands, key)  # type: ignore[no-any-return]
