"""A stretch of a graph that is traced as one function, and so runs as one plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jitnet.lang as jl
from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import Array, is_integer
from jitnet.compiler.ir.graph import Precision
from jitnet.eager.jit.entries import Numbers, Variant, assemble
from jitnet.eager.jit.specialization import Body, Family
from jitnet.graph.execution.interpreter import only_rearranges
from jitnet.graph.execution.tracer import Irregular, Tracer
from jitnet.graph.ir.graph import OnnxNode, TensorInfo
from jitnet.graph.ir.values import ShapeTensor, has_strings
from jitnet.graph.ops.resolver import Converters
from jitnet.kernels.movement import reshape
from jitnet.lang.shapes import GraphBreak, static_value
from jitnet.lang.tracing import current
from jitnet.lang.values import node_of
from jitnet.runtime.plan import Executable, Plan
from jitnet.utils.lru import LRUCache

_MOST_NUMBERS = 16  # a longer vector of integers is data, even if it is known
_MOST_FAMILIES = 256


class Split(BaseException):  # not an Exception, so that no handler on the way swallows it
    """The node `position` cannot be traced until those before it have run; or not at all."""

    def __init__(self, position: int, interpreted: bool) -> None:
        self.position, self.interpreted = position, interpreted


class Replay(NamedTuple):
    """A plan at definite sizes that gives a segment's outputs from the tensors `inputs`."""

    inputs: tuple[str, ...]
    binding: Executable


@dataclass(frozen=True)
class _Passed:
    """Stands for an output that is simply the operand `number`."""

    number: int


@dataclass(eq=False)
class Partition:
    """Nodes, what they take from earlier ones, and the names of what later ones need."""

    nodes: Sequence[OnnxNode]
    inputs: Sequence[TensorInfo]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    converters: Converters
    backend: Backend
    precision: Precision
    _families: LRUCache[Hashable, Family] = field(default_factory=lambda: LRUCache(_MOST_FAMILIES))

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The outputs for `values`, both in the forms that the executor holds."""
        family, numbers, operands, body = self._resolve(values)
        variant, binding, outputs, _ = family.run(numbers, operands, body)
        if self._is_plain(variant):
            return outputs
        return [_resolved(result, operands) for result in assemble(variant, binding, outputs)]

    def plans(self, values: Sequence[Any], compiled: bool = False) -> list[Plan]:
        """The plans that `run` would take."""
        family, numbers, operands, body = self._resolve(values)
        return family.plans(numbers, operands, body, compiled=compiled)

    def replay(self, values: Sequence[Any]) -> Replay | None:
        """The plan that `run` took for the tensors `values`, if that was all that it did."""
        family, numbers, operands, _ = self._resolve(values)
        found = family.bindings.lookup(numbers)
        if not found or len(operands) != len(values):
            return None
        variant, binding = found[0]
        if variant.sequels is not None or variant.compiled.captured or not self._is_plain(variant):
            return None
        return Replay(tuple(info.name for info in self.inputs), binding)

    def _is_plain(self, variant: Variant) -> bool:
        """Whether the segment's outputs are just those of the plan."""
        flat = variant.structure == (list, None, (None,) * len(self.outputs))
        return flat and len(variant.plan.graph.outputs) == len(self.outputs)

    def _resolve(self, values: Sequence[Any]) -> tuple[Family, Numbers, list[Storage], Body]:
        operands: list[Storage] = []
        sizes: list[int] = []
        key = tuple([_take(value, operands, sizes) for value in values])
        family = self._families.lookup(key)
        if family is None:
            types = [(operand.dtype, len(operand.shape)) for operand in operands]
            family = Family(self.backend, types, len(sizes), frozenset(self._dynamic(values)))
            self._families.put(key, family)
        lengths = [length for operand in operands for length in operand.shape]
        return family, (*lengths, *sizes), operands, functools.partial(self._trace, key)

    def _dynamic(self, values: Sequence[Any]) -> Iterator[int]:
        """The positions, among the axes of all operands, of those that are declared dynamic."""
        start = 0
        for info, value in zip(self.inputs, values, strict=True):
            operands: list[Storage] = []
            _take(value, operands, [])
            for operand in operands:
                declared = enumerate((info.shape or ())[: len(operand.shape)], start)
                yield from (position for position, size in declared if not isinstance(size, int))
                start += len(operand.shape)

    def _trace(self, key: tuple[Any, ...], operands: list[jl.Value], sizes: list[int]) -> list[Any]:
        current().precision, pending = self.precision, (iter(operands), iter(sizes))
        forms = zip(self.inputs, key, strict=True)
        given = {info.name: _restore(form, *pending) for info, form in forms}
        tracer = Tracer(self.converters, given, self.constants)
        for position, node in enumerate(self.nodes):
            read = [given.get(name, self.constants.get(name)) for name in node.reads]
            if has_strings(read) or self.converters.needs_host(node):
                raise Split(position, interpreted=True)
            # A trace is good for one length only, so a list from outside is left to Python.
            rearranges = only_rearranges(node) and not self.converters.is_custom(node)
            if rearranges and isinstance(given.get(node.inputs[0]), list):
                raise Split(position, interpreted=True)
            try:
                tracer.add(node)
            except Irregular:
                raise Split(position, interpreted=True) from None
            except GraphBreak:
                if position == 0 and node.kind != "If":
                    raise  # nothing lies before it: the family reads the value, and comes back
                raise Split(position, interpreted=node.kind == "If") from None
        passed = {node_of(operand): _Passed(number) for number, operand in enumerate(operands)}
        return [_leaving(tracer[name], passed) for name in self.outputs]


def _take(value: Any, operands: list[Storage], sizes: list[int]) -> Hashable:
    """Notes the operands and sizes in `value`, and returns a key for its form."""
    if value is None:
        return None
    if type(value) is list:
        return list, *[_take(item, operands, sizes) for item in value]
    if type(value) is ShapeTensor:
        sizes += value.numbers
        return ShapeTensor, value.dtype, value.shape
    operands.append(value)
    return len(value.shape), value.dtype


def _restore(key: Any, operands: Iterator[jl.Value], sizes: Iterator[int]) -> Any:
    """The traced form of what `_take` made `key` of."""
    if key is None:
        return None
    if key[0] is list:
        return [_restore(item, operands, sizes) for item in key[1:]]
    if key[0] is ShapeTensor:
        _, dtype, shape = key
        return reshape(jl.vector([next(sizes) for _ in range(math.prod(shape))], dtype), shape)
    return next(operands)


def _leaving(value: Any, passed: Mapping[Any, _Passed]) -> Any:
    """An output in the form that costs least: no kernel copies an operand or spells out a shape."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_leaving(item, passed) for item in value]
    small = all(type(size) is int for size in value.shape) and value.size <= _MOST_NUMBERS
    if small and is_integer(value.dtype) and (numbers := static_value(value)) is not None:
        return ShapeTensor(value.dtype, value.shape, tuple(numbers))
    return passed.get(node_of(value), value)


def _resolved(result: Any, operands: Sequence[Storage]) -> Any:
    if type(result) is list:
        return [_resolved(item, operands) for item in result]
    return operands[result.number] if type(result) is _Passed else result
