"""Keeps attention, recurrent layers and interpolation whole while AOTAutograd traces.

torch would expand them before any decomposition table is asked: into one of four kernels with a
backward op each, a copy of the cell for each time step, or a gather for each corner. Here each
becomes a wrapped op, so it has jitnet's own gradient, and is separable or matches flash attention.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from jitnet.eager.jit.dispatch import op
from jitnet.kernels import movement
from jitnet.kernels.recurrent_stacks import CELLS, recurrent_stack
from jitnet.kernels.resampling import interpolate
from jitnet.lang import Value
from jitnet.torch import dtypes, layouts
from jitnet.torch.attention import attention
from jitnet.torch.wrapping import Wrapped

aten = torch.ops.aten
_KEYS = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd
_UPSAMPLING = "linear1d", "bilinear2d", "trilinear3d", "bicubic2d"


@Wrapped
@op
def rnn(x: Value, weights: Sequence[Any], start: Sequence[Value], *settings: Any) -> Any:
    """Recurrent layers with no dropout between them."""
    return recurrent_stack(x, weights, start, None, *settings)


@Wrapped
@op
def upsample(x: Value, *settings: Any, order: Sequence[int]) -> Value:
    """`interpolate`, with the axes of its result in the order in which they are stored."""
    return movement.transpose(interpolate(x, *settings), order)


def _fake_result(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The program may view the result, so torch is asked for the strides that it would have."""

    def stand_in(x: Any) -> Any:
        like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return like.requires_grad_(x.requires_grad)

    with disable_proxy_modes_tracing():
        stand_ins = (stand_in(x) if isinstance(x, torch.Tensor) else x for x in args)
        return original(*stand_ins, **kwargs)


def _attention(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype not in dtypes.SHARED or args[0].is_nested:
        return original(*args, **kwargs)
    order = layouts.order_of(_fake_result(original, *args, **kwargs))
    return attention(*args, scale=kwargs.get("scale"), order=order)


def _upsample(mode: str, original: Callable[..., Any], *args: Any) -> Any:
    x, size, align_corners, scales = args
    is_static = all(type(n) in (int, float) for n in (*x.shape[2:], *(size or scales)))
    if not (is_static and x.is_floating_point() and x.dtype in dtypes.SHARED):
        return original(*args)
    like = _fake_result(original, *args)
    if scales and mode != "bicubic" and (x.is_cpu or like.shape[2:] == x.shape[2:]):
        axes = zip(scales, x.shape[2:], like.shape[2:], strict=True)
        scales = [1.0 if old == new else scale for scale, old, new in axes]  # torch copies those
    order = tuple(layouts.order_of(like))
    stored = upsample.through_custom_op(x, size, scales, mode, align_corners, order=order)
    result = stored.permute(layouts.inverse(order))
    # torch rounds the size in floating point: 100 * 0.29 gives it 28 elements.
    return result if result.shape[2:] == like.shape[2:] else original(*args)


def _recurrent(cell: str, original: Callable[..., Any], *args: Any) -> Any:
    x, start, parameters, has_biases, layers, dropout, train, bidirectional, batch_first = args
    directions, count = 1 + bidirectional, 4 if has_biases else 2
    if len(parameters) != layers * directions * count:  # an LSTM with projections
        return original(*args)
    weights = [[*own, None, None][:4] for own in _chunks(parameters, count)]
    parts, finals = start if cell == "lstm" else [start], []
    together = directions if dropout and train else len(weights)
    x = x.transpose(0, 1) if batch_first else x
    for n, own in enumerate(_chunks(weights, together)):
        x = torch.dropout(x, dropout, True) if n else x
        state = [part[n * together : (n + 1) * together] for part in parts]
        x, final = rnn.through_custom_op(x, own, state, cell, bidirectional, x.is_cuda)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _chunks(items: Sequence[Any], length: int) -> list[Sequence[Any]]:
    return [items[first : first + length] for first in range(0, len(items), length)]


@contextlib.contextmanager
def _overridden(target: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """Gives an op the kernel `rule(original, ...)` in the Python dispatcher, which tracing uses."""
    saved = dict(target.py_kernels)
    original = saved.get(_KEYS[0], functools.partial(target._op_dk, _KEYS[0]))
    for key in _KEYS:
        target.py_kernels[key] = functools.partial(rule, original)
    target._dispatch_cache.clear()
    try:
        yield
    finally:
        target.py_kernels.clear()
        target.py_kernels.update(saved)
        target._dispatch_cache.clear()


@contextlib.contextmanager
def kept_whole() -> Iterator[None]:
    """Within this block, tracing records those ops as wrapped ones."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_overridden(aten.scaled_dot_product_attention.default, _attention))
        for cell in CELLS:
            rule = functools.partial(_recurrent, cell)
            stack.enter_context(_overridden(getattr(aten, cell).input, rule))
        for name in _UPSAMPLING:
            rule = functools.partial(_upsample, name[:-2])
            stack.enter_context(_overridden(getattr(aten, f"upsample_{name}").vec, rule))
        yield
