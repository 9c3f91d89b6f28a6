"""A stretch of a graph that is traced as one function, and so runs as one plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import jitnet.lang as jl
from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.dtypes import Array, DType, is_integer
from jitnet.eager.specialization import Body, Family, Numbers, assemble
from jitnet.graph.structure import Node
from jitnet.graph.support import Converters
from jitnet.graph.tracer import Irregular, Tracer
from jitnet.kernels.movement import reshape
from jitnet.lang.shapes import Unknown, settled
from jitnet.runtime.bounded import Bounded
from jitnet.runtime.plans import Plan

_MOST_NUMBERS = 16  # a longer vector of integers is data, even if it is known


class Counts(NamedTuple):
    """Integers that follow from shapes. They stay on the host, for later plans to take as sizes."""

    dtype: DType
    shape: tuple[int, ...]
    numbers: tuple[int, ...]

    def array(self) -> Array:
        """The integers as the tensor that they stand for."""
        return np.array(self.numbers, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class _Passed:
    """Stands for an output that is simply the operand `number`."""

    number: int


class Split(BaseException):
    """The node `position` needs values that are only there once those before it have run."""

    def __init__(self, position: int, on_host: bool) -> None:
        self.position, self.on_host = position, on_host


@dataclass(eq=False)
class Segment:
    """Nodes, the names of what they take from earlier ones, and of what later ones need."""

    nodes: Sequence[Node]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    converters: Converters
    backend: Backend
    dynamic: Mapping[str, Collection[int]]
    """The axes that the model declares as dynamic."""
    _families: Bounded[Hashable, Family] = field(default_factory=lambda: Bounded(256))

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The outputs for `values`: storages, lists of them, None, or `Counts`."""
        family, numbers, operands, body = self._resolve(values)
        variant, binding, outputs = family.run(numbers, operands, body)
        if len(outputs) == len(variant.leaves) and variant.structure == self._flat:
            return outputs
        results = assemble(variant, binding, outputs)
        return [_resolved(result, operands) for result in results]

    def plans(self, values: Sequence[Any], compiled: bool) -> list[Plan]:
        """The plans that `run` would take."""
        family, numbers, operands, body = self._resolve(values)
        return family.plans(numbers, operands, body, compiled)

    def __post_init__(self) -> None:
        self._flat = (list, None, (None,) * len(self.outputs))

    def _resolve(self, values: Sequence[Any]) -> tuple[Family, Numbers, list[Storage], Body]:
        operands: list[Storage] = []
        sizes: list[int] = []
        key = tuple([_take(value, operands, sizes) for value in values])
        numbers: Numbers = ()
        for operand in operands:
            numbers += operand.shape
        family = self._families.recall(key)
        if family is None:
            types = [(operand.dtype, len(operand.shape)) for operand in operands]
            family = Family(
                self.backend, types, len(sizes), frozenset(self._dynamic_positions(values))
            )
            self._families.remember(key, family)
        return family, (*numbers, *sizes), operands, lambda *traced: self._trace(key, *traced)

    def _dynamic_positions(self, values: Sequence[Any]) -> Iterator[int]:
        start = 0
        for name, value in zip(self.inputs, values, strict=True):
            _take(value, operands := [], [])
            for operand in operands:
                yield from (start + axis for axis in self.dynamic.get(name, ()))
                start += len(operand.shape)

    def _trace(self, key: tuple[Any, ...], operands: list[jl.Value], sizes: list[int]) -> list[Any]:
        pending = iter(operands), iter(sizes)
        given = {
            name: _restore(part, *pending) for name, part in zip(self.inputs, key, strict=True)
        }
        tracer = Tracer(self.converters, {**self._constants_read(), **given})
        for position, node in enumerate(self.nodes):
            try:
                tracer.add(node)
            except Irregular:
                raise Split(position, on_host=True) from None
            except Unknown:
                if position or node.op_type == "If":
                    raise Split(position, on_host=node.op_type == "If") from None
                raise
        numbers = {operand.node: _Passed(number) for number, operand in enumerate(operands)}
        return [_leaving(tracer[name], numbers.get) for name in self.outputs]

    def _constants_read(self) -> dict[str, Array]:
        read = (name for node in self.nodes for name in node.reads)
        return {name: self.constants[name] for name in read if name in self.constants}


def _take(value: Any, operands: list[Storage], sizes: list[int]) -> Hashable:
    """Notes the operands and sizes in `value`, and returns a key for its form."""
    if value is None:
        return None
    if type(value) is list:
        return list, *[_take(item, operands, sizes) for item in value]
    if type(value) is Counts:
        sizes += value.numbers
        return Counts, value.dtype, value.shape
    operands.append(value)
    return len(value.shape), value.dtype


def _restore(key: Any, operands: Iterator[jl.Value], sizes: Iterator[int]) -> Any:
    """The traced form of what `_take` made `key` of."""
    if key is None:
        return None
    if key[0] is list:
        return [_restore(item, operands, sizes) for item in key[1:]]
    if key[0] is Counts:
        _, dtype, shape = key
        return reshape(jl.vector([next(sizes) for _ in range(math.prod(shape))], dtype), shape)
    return next(operands)


def _leaving(value: Any, passed: Callable[[Any], _Passed | None]) -> Any:
    """An output in the form that costs least: no kernel copies an operand or spells out a shape."""
    if not isinstance(value, jl.Value):
        return value and [_leaving(item, passed) for item in value]
    small = all(type(size) is int for size in value.shape) and value.size <= _MOST_NUMBERS
    if small and is_integer(value.dtype) and (numbers := settled(value)) is not None:
        return Counts(value.dtype, value.shape, tuple(numbers))
    return passed(value.node) or value


def _resolved(result: Any, operands: Sequence[Storage]) -> Any:
    if type(result) is list:
        return [_resolved(item, operands) for item in result]
    return operands[result.number] if type(result) is _Passed else result
