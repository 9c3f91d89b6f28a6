"""`as_strided` and its scatter, which address a tensor by the memory layout that torch gave it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import movement
from jitnet.lang import Scalar, Value
from jitnet.torch import layouts
from jitnet.torch.ops.registry import converts


def _stays_inside(args: dict[str, Any]) -> bool:
    """Whether the operand is dense and starts its storage, and nothing beyond it is addressed."""
    x, offset = args["self"], layouts.example(args["storage_offset"] or 0)
    shape, strides, size, stride = (
        [*map(layouts.example, sizes)]
        for sizes in (x.shape, x.stride(), args["size"], args["stride"])
    )
    last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    is_dense = layouts.dense_order(shape, strides) is not None
    return (
        is_dense and not layouts.example(x.storage_offset()) and last < layouts.example(x.numel())
    )


def _position(index: Sequence[Scalar], strides: Sequence[int], offset: int | None) -> Any:
    return sum(map(operator.mul, index, strides), 0 if offset is None else offset)


@converts("as_strided", _stays_inside)
def as_strided(x: Value, shape: Sequence[int], *where: Any, fake: Any) -> Value:
    flat = movement.ravel(movement.transpose(x, layouts.order_of(fake)))
    return jl.compute(shape, lambda *i: flat[_position(i, *where)])


@converts("as_strided_scatter", _stays_inside)
def as_strided_scatter(
    x: Value, part: Value, shape: Sequence[int], *where: Any, fake: Any
) -> Value:
    stored = movement.transpose(x, order := layouts.order_of(fake))
    flat = jl.scatter(
        movement.ravel(stored), shape, lambda *i: (_position(i, *where), part[i]), "set"
    )
    back = layouts.inverse(order)
    return movement.transpose(movement.reshape(flat, stored.shape), back)
