"""Pooling and its gradients, over two or three axes, with or without a batch axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import pooling
from jitnet.kernels.movement import expand_dims, squeeze
from jitnet.kernels.utils.axes import ndrange
from jitnet.kernels.utils.precision import widened
from jitnet.kernels.utils.windows import slide, taps
from jitnet.lang import Scalar, Value
from jitnet.torch.ops.contractions import per_axis
from jitnet.torch.ops.registry import convert_all
from jitnet.torch.vjp import vjp


def _batched(rank: int, function: Callable[..., Any], *args: Any) -> Any:
    """`function` of tensors that are given a batch axis if they have none."""
    if args[0].ndim == rank + 2:
        return function(*args)
    results = function(*(expand_dims(x, 0) if isinstance(x, Value) else x for x in args))
    return squeeze(results, 0) if isinstance(results, Value) else [squeeze(y, 0) for y in results]


def _geometry(kernel: Sequence[int], stride: Sequence[int], *others: Sequence[int]) -> list[Any]:
    return [*map(per_axis, (kernel, stride or kernel, *others))]


def _max_pool(x: Value, *settings: Any) -> tuple[Value, Value]:
    return pooling.max_pool_with_indices(x, *_geometry(*settings[:4]), settings[4])  # type: ignore[call-arg]


def _max_pool_backward(grad: Value, x: Value, *settings: Any) -> Value:
    """The VJP of reading each window at its index. Written over the taps, it is a gather."""
    kernel, stride, padding, dilation = _geometry(*settings[:4])
    windows, indices = slide(x, kernel, stride, padding, dilation, settings[4]), settings[5]

    def selected(x: Value) -> Value:
        def process(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
            return jl.sum(
                jl.where(
                    jl.ravel(at, x.shape[2:]) == indices[n, c, *out], jl.load(x, (n, c, *at)), 0
                )
                for _, at in taps(windows, out)
            )

        return jl.compute(grad.shape, process)

    return vjp(selected, [x], [grad])[0]


def _avg_pool(x: Value, *settings: Any) -> Any:
    (kernel, stride, padding), (ceil_mode, padded, divisor) = _geometry(*settings[:3]), settings[3:]
    if divisor is None:
        return pooling.avg_pool(x, kernel, stride, padding, ceil_mode, padded)
    return pooling.sum_pool(widened(x), kernel, stride, padding, ceil_mode) / divisor


def _adaptive_max_pool(x: Value, size: Sequence[int]) -> tuple[Value, Value]:
    greatest, plane = pooling.adaptive_max_pool(x, tuple(size)), x.shape[2:]

    def first_maximum(n: Scalar, c: Scalar, *out: Scalar) -> Scalar:
        axes = list(zip(out, plane, size, strict=True))
        starts = [i * length // count for i, length, count in axes]
        stops = [((i + 1) * length + count - 1) // count for i, length, count in axes]

        def candidate(offset: Sequence[Scalar]) -> Scalar:
            at = [start + i for start, i in zip(starts, offset, strict=True)]
            element = jl.load(x, (n, c, *at))
            found = (element == greatest[n, c, *out]) | (element != element)
            return jl.where(found, jl.ravel(at, plane), math.prod(plane))

        extents: Any = [stop - start for start, stop in zip(starts, stops, strict=True)]
        return jl.min(candidate(offset) for offset in ndrange(extents))

    return greatest, jl.compute(greatest.shape, first_maximum)


def _adaptive_max_pool_backward(grad: Value, x: Value, indices: Value) -> Value:
    def step(*i: Scalar) -> tuple[Any, Scalar]:
        return (*i[:2], *jl.unravel(indices[i], x.shape[2:])), grad[i]

    return jl.scatter(jl.zeros(x.shape, grad.dtype), grad.shape, step)


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": lambda grad, x, *rest: vjp(lambda x: _avg_pool(x, *rest), [x], [grad])[
        0
    ],
    "_adaptive_avg_pool{}d": lambda x, size: pooling.adaptive_avg_pool(x, tuple(size)),
    "_adaptive_avg_pool{}d_backward": (
        lambda grad, x: vjp(lambda x: pooling.adaptive_avg_pool(x, grad.shape[2:]), [x], [grad])[0]
    ),
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
}
convert_all(
    {
        name.format(rank): functools.partial(_batched, rank, function)
        for name, function in _POOLS.items()
        for rank in (2, 3)
    }
)
