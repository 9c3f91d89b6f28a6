"""Converters for sequences, which are lists of values, and optionals, which are None if empty."""

from __future__ import annotations

from typing import Any, TypeAlias

import jitnet.lang as jl
from jitnet.errors import ArgumentError, BoundsError
from jitnet.graph.ops.registry import converts
from jitnet.kernels.movement import concatenate, split_sizes, stack, unstack
from jitnet.lang import Value

Position: TypeAlias = Value | int | None
"""The fallback interpreter calls these converters too, with a position that it has read back."""


@converts("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    """`dtype` is ignored: an empty list has no element type."""
    return []


@converts("SequenceConstruct", since=11)
def sequence_construct(*items: Value) -> list[Value]:
    return list(items)


@converts("SequenceLength", since=11)
def sequence_length(sequence: list[Value]) -> Value:
    return jl.constant(len(sequence), "int64")


@converts("SequenceAt", since=11)
def sequence_at(sequence: list[Value], position: Position) -> Value:
    return sequence[_index(position, sequence, last=len(sequence) - 1)]


@converts("SequenceInsert", since=11)
def sequence_insert(sequence: list[Value], item: Value, position: Position = None) -> list[Value]:
    index = _index(position, sequence, last=len(sequence))
    return [*sequence[:index], item, *sequence[index:]]


@converts("SequenceErase", since=11)
def sequence_erase(sequence: list[Value], position: Position = None) -> list[Value]:
    index = _index(position, sequence, last=len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


def _index(position: Position, sequence: list[Value], last: int) -> int:
    """`position` as a non-negative index. It may be at most `last`, which is also its default."""
    position = last if position is None else position
    numbers = [position] if isinstance(position, int | float) else jl.known(position)
    if len(numbers) != 1:
        raise ArgumentError(f"a position in a sequence is one number, not {len(numbers)}")
    index = int(numbers[0])
    if not -len(sequence) <= index <= last:
        raise BoundsError(f"position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


@converts("SplitToSequence", since=11)
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    if split is None and not keepdims:
        return unstack(x, axis)
    if split is not None and split.ndim:
        return split_sizes(x, jl.known(split), axis)
    [size] = [1] if split is None else jl.known(split)
    if size < 1:
        raise ArgumentError(f"the length of the pieces must be at least 1, not {size}")
    length = x.shape[jl.normalize_axis(axis, x.ndim)]
    count = int((length + size - 1) // size) - 1
    return split_sizes(x, [*[size] * count, length - size * count], axis) if count >= 0 else []


@converts("ConcatFromSequence", since=11, new_axis=(0, 1))
def concat_from_sequence(sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return (stack if new_axis else concatenate)(sequence, axis)


@converts("Optional", since=15)
def optional(content: Any = None, *, type: Any = None) -> Any:
    """`type` is ignored: it only declares what an empty optional would hold."""
    return content


@converts("OptionalHasElement", since=15)
def optional_has_element(content: Any = None) -> Value:
    return jl.constant(content is not None)


@converts("OptionalGetElement", since=15)
def optional_get_element(content: Any) -> Any:
    if content is None:
        raise ArgumentError("the optional is empty, so it has no element to get")
    return content
