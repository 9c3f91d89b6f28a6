"""A partition: consecutive nodes of an ONNX graph that are traced as one compiled function."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jitnet.lang as jl
from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import Array, is_integer
from jitnet.compiler.ir.graph import Precision
from jitnet.eager.jit.compiled import CompiledFunction, FastPath
from jitnet.eager.jit.specialization import Signature, SizeHint
from jitnet.graph.caching.runs import SavedStage
from jitnet.graph.caching.stages import FlatValues
from jitnet.graph.execution.interpreter import only_rearranges
from jitnet.graph.execution.recording import Passed, variant_of
from jitnet.graph.execution.tracer import Irregular, Tracer
from jitnet.graph.ir.graph import OnnxNode
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.values import ShapeTensor, flatten, has_strings
from jitnet.graph.ops.resolver import Converters
from jitnet.kernels.movement import reshape
from jitnet.lang.shapes import GraphBreak, static_value
from jitnet.lang.tracing import current
from jitnet.lang.values import node_of
from jitnet.runtime import profiling
from jitnet.runtime.plan import Plans

_LONGEST_SHAPE = 16  # a longer vector of integers is data, even if it is known


class Split(BaseException):  # not an Exception, so that no handler on the way swallows it
    """Splits a partition at the node `position`, which needs computed data or the interpreter."""

    def __init__(self, position: int, interpreted: bool) -> None:
        self.position, self.interpreted = position, interpreted


@dataclass(eq=False)
class Partition:
    """Nodes, the tensors that they read from earlier nodes, and those that later nodes read."""

    nodes: Sequence[OnnxNode]
    inputs: Sequence[TensorInfo]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    converters: Converters
    backend: Backend
    precision: Precision
    size_hint: SizeHint
    saved: SavedStage | None = None
    """If set, it takes over each plan once that has run, and the plan's IR is dropped."""
    _compiled: CompiledFunction = field(default_factory=CompiledFunction)

    def run(self, values: Sequence[Any], plans: Plans | None = None, last: str = "run") -> Any:
        """Compute the outputs from the inputs `values`. See `CompiledFunction.run` for the rest."""
        call = _PartitionCall(self, values)
        variants = None if plans is not None or profiling.OPEN else call.variants
        if variants and (results := variants.run(call, last == "run")) is not None:
            return results
        run = (compiled := self._compiled).run(call, plans, last)
        if variants and self.saved:
            stages = run.stages or compiled.only_stage(call, run)
            if variant := variant_of(stages, self.saved.plans):
                variants.add(variant, [stage.numbers for stage in stages])
                self.saved.record(call, variant)
                self._compiled = CompiledFunction()
        if last != "run":
            return []
        return _resolved(run.entry.result(run.executable.sizes, run.outputs), call.inputs)

    def fast_path(self, values: Sequence[Any], positions: Sequence[int]) -> FastPath | None:
        """The fast path for `values`, if they and all outputs are plain tensors."""
        call = _PartitionCall(self, values)
        if len(call.inputs) != len(values):
            return None
        flat_list: Any = list, None, (None,) * len(self.outputs)
        if call.variants:
            plan = call.variants.only_plan(call)
            return FastPath(plan, flat_list, _unless_profiling, positions) if plan else None
        fast = self._compiled.fast_path(call, positions)
        return fast if fast and fast.structure == flat_list else None

    def trace(self, given: Mapping[str, Any], operands: list[jl.Value]) -> list[Any]:
        """Trace the nodes on the inputs `given`, whose tensors are `operands`."""
        current().precision = self.precision
        if self.saved and (target := self.saved.plans.ahead):
            current().has_block_dots = target.cost_model.has_block_dots
        tracer = Tracer(self.converters, given, self.constants)
        for position, node in enumerate(self.nodes):
            read = [given.get(name, self.constants.get(name)) for name in node.reads]
            if has_strings(read) or self.converters.needs_host(node):
                raise Split(position, interpreted=True)
            # A trace holds for one length only, so sequence ops on an input are interpreted.
            rearranges = only_rearranges(node) and not self.converters.is_custom(node)
            if rearranges and isinstance(given.get(node.inputs[0]), list):
                raise Split(position, interpreted=True)
            try:
                tracer.add(node)
            except Irregular:
                raise Split(position, interpreted=True) from None
            except GraphBreak:
                if position == 0 and node.kind != "If":
                    raise  # there is nothing to split off, so the compiled function breaks here
                raise Split(position, interpreted=node.kind == "If") from None
        passed = {node_of(operand): Passed(number) for number, operand in enumerate(operands)}
        return [_as_output(tracer[name], passed) for name in self.outputs]


def _unless_profiling() -> tuple[()] | None:
    return None if profiling.OPEN else ()


class _PartitionCall(FlatValues):
    """The inputs of a partition, flattened for its `CompiledFunction`."""

    roots: Sequence[Any] = ()

    def __init__(self, partition: Partition, values: Sequence[Any]) -> None:
        super().__init__(values)
        self._partition, self._values = partition, values
        self.variants = partition.saved.variants(self) if partition.saved else None

    def signature(self) -> Signature:
        """All axes that the graph declares dynamic become symbolic together."""
        declared: list[bool] = []
        for info, value in zip(self._partition.inputs, self._values, strict=True):
            operands: list[Storage] = []
            flatten(value, operands, [])
            dynamic = {n for n, size in enumerate(info.shape or ()) if not isinstance(size, int)}
            declared += [axis in dynamic for x in operands for axis in range(len(x.shape))]
        types = [(x.dtype, len(x.shape)) for x in self.inputs]
        linked = frozenset(position for position, is_dynamic in enumerate(declared) if is_dynamic)
        backend, hint = self._partition.backend, self._partition.size_hint
        symbolic = partial(self.variants.symbolic, linked=linked) if self.variants else None
        return Signature(backend, types, len(self.sizes), linked, (), None, hint, symbolic, True)

    def trace(self, operands: list[jl.Value], sizes: list[int]) -> list[Any]:
        pending = iter(operands), iter(sizes)
        keys = zip(self._partition.inputs, self.key, strict=True)
        return self._partition.trace({x.name: _restore(key, *pending) for x, key in keys}, operands)


def _restore(key: Any, operands: Iterator[jl.Value], sizes: Iterator[int]) -> Any:
    """The traced form of what `flatten` made `key` of."""
    if key is None:
        return None
    if key[0] is list:
        return [_restore(item, operands, sizes) for item in key[1:]]
    if key[0] is ShapeTensor:
        _, dtype, shape = key
        return reshape(jl.vector([next(sizes) for _ in range(math.prod(shape))], dtype), shape)
    return next(operands)


def _as_output(value: Any, passed: Mapping[Any, Passed]) -> Any:
    """The cheapest form of an output: no kernel copies an operand or materializes a shape."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_as_output(item, passed) for item in value]
    small = all(type(size) is int for size in value.shape) and value.size <= _LONGEST_SHAPE
    if small and is_integer(value.dtype) and (numbers := static_value(value)) is not None:
        return ShapeTensor(value.dtype, value.shape, tuple(numbers))
    return passed.get(node_of(value), value)


def _resolved(result: Any, operands: Sequence[Storage]) -> Any:
    if type(result) is list:
        return [_resolved(item, operands) for item in result]
    return operands[result.number] if type(result) is Passed else result
