"""Strided tensors as row-major buffers. A permuted dense tensor is a buffer and a transpose."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import jitnet.lang as jl
from jitnet.compiler.ir.graph import Input, Node
from jitnet.kernels.movement import transpose
from jitnet.lang import DType, Value
from jitnet.lang.scalars import as_index

ORDER = "jitnet_order"
"""The key in a node's `meta` of an order of axes that replaces torch's."""
_ANY_SIZE = 64  # stands for each symbol when strides are only ranked


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The axes from outermost to innermost, unless the elements have gaps or overlap."""
    if 0 in shape:
        return tuple(range(len(shape)))
    order = _by_stride(shape, strides)
    dense = zip(shape, strides, dense_strides(shape, order), strict=True)
    return order if all(size == 1 or given == own for size, given, own in dense) else None


def _by_stride(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """An axis of length one has no meaningful stride, and keeps its place."""
    long = iter(sorted((k for k, size in enumerate(shape) if size != 1), key=lambda k: -strides[k]))
    return tuple(k if size == 1 else next(long) for k, size in enumerate(shape))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """The strides of a dense tensor whose axes lie in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def example(size: Any) -> int:
    """A value that one of torch's sizes may have. This adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    expr = size.node.expr
    return int(expr.xreplace(dict.fromkeys(expr.free_symbols, _ANY_SIZE)))


def order_of(fake: Any) -> tuple[int, ...]:
    """The axes of a fake tensor from outermost to innermost. This adds no guard."""
    shape = [2 if isinstance(size, torch.SymInt) else size for size in fake.shape]
    return _by_stride(shape, [*map(example, fake.stride())])


def exact_strides(fake: Any) -> tuple[int, ...] | None:
    """The strides of a fake tensor, if it is dense and none of its sizes is symbolic."""
    is_static = all(type(size) is int for size in (*fake.shape, *fake.stride()))
    return (
        fake.stride() if is_static and dense_order(fake.shape, fake.stride()) is not None else None
    )


def stored_order(node: Any) -> tuple[int, ...]:
    """The order in which a region stores the axes of a node's value."""
    return node.meta.get(ORDER) or order_of(node.meta["val"])


def stored_strides(node: Any, shape: Sequence[int]) -> tuple[int, ...]:
    """The strides with which it does."""
    exact = None if ORDER in node.meta else exact_strides(node.meta["val"])
    return exact or dense_strides(shape, stored_order(node))


def is_view(node: Any) -> bool:
    """Whether a node's result shares its operand's memory."""
    is_unsafe_view = node.target is torch.ops.aten._unsafe_view.default
    return is_unsafe_view or bool(getattr(node.target, "is_view", False))


class Operand(NamedTuple):
    """A tensor that a plan reads."""

    buffer: Node
    value: Value


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return [order.index(axis) for axis in range(len(order))]


def dense_operand(shape: Sequence[int], order: Sequence[int], dtype: DType) -> Operand:
    """A dense tensor whose axes lie in `order`."""
    buffer = Input(tuple(as_index(shape[axis]) for axis in order), dtype)
    if list(order) == sorted(order):
        return Operand(buffer, Value(buffer))
    return Operand(buffer, transpose(Value(buffer), inverse(order)))


def strided_operand(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Operand:
    """Any tensor that is not empty, as a view of the span from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = Value(buffer := Input((as_index(span),), dtype))
    return Operand(buffer, jl.compute(shape, lambda *i: flat[sum(map(operator.mul, i, strides))]))
