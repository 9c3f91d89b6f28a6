"""Traces a decoder into a plan that appends tokens to its cache in place.

The cache is a set of buffers of a fixed capacity, which are donated to the plan.
GroupQueryAttention takes them whole. Any other graph gets a view of the filled part as its past.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jitnet.lang as jl
from jitnet.backends.protocol import Backend
from jitnet.compiler.ir.dtypes import INT64, Array
from jitnet.compiler.ir.expr import Symbol, const
from jitnet.compiler.ir.graph import Compute, Input, Node, Origin, ancestors
from jitnet.compiler.passes.mixed_precision import as_precision
from jitnet.compiler.pipeline import graph_of
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.graph.decoding.concatenations import CacheReaders
from jitnet.graph.decoding.interface import (
    LAST_POSITIONS,
    TOTAL_LENGTH,
    Cache,
    Interface,
    interface_of,
    refuse,
)
from jitnet.graph.decoding.last_token import narrowed
from jitnet.graph.execution.executor import Settings
from jitnet.graph.execution.unrolling import UnrollingTracer
from jitnet.graph.ir.graph import OnnxNode
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.model import Model
from jitnet.kernels.creation import full
from jitnet.kernels.utils.axes import replaced
from jitnet.lang import Value
from jitnet.lang.scalars import as_index, from_expr
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import current, name_scope, tracing
from jitnet.lang.values import node_of
from jitnet.runtime.devices import backend_of
from jitnet.runtime.flattening import SizeCompiler
from jitnet.runtime.plan import Executable, Plan
from jitnet.runtime.sizes import SizeProgram
from jitnet.runtime.stats import COUNTERS

_BLOCK, _GPU_BLOCK = 128, 512  # tokens; each new block costs a GPU one more CUDA graph


@dataclass(eq=False)
class Program:
    """A plan from the ids, the start and the buffers, to the last logits and the buffers.

    Its sizes are the number of new tokens, and that of the cached ones. If it is padded, the second
    is instead the blocks of the cache that it may read, and it takes the start as data.
    """

    plan: Plan
    sizes: SizeProgram
    conditions: tuple[int, ...]
    """The positions among `sizes` of what must hold."""
    room: tuple[int, int] | None
    """For one token: the greatest sizes, so that its intermediate buffers never move."""

    def bind(self, numbers: Sequence[int]) -> Executable | None:
        """The plan at these sizes, if it serves them."""
        serves = all(self.sizes(numbers).shape(self.conditions))
        return Executable(self.plan, ShapeEnv(numbers), self.room) if serves else None


@dataclass(frozen=True)
class Source:
    """All that a decoder's programs are made from."""

    interface: Interface
    constants: Mapping[str, Array]
    settings: Settings
    capacity: int
    block: int
    """The tokens by which the part of the cache that a padded program reads grows."""
    target: Backend
    """The backend that the programs are saved for."""

    @classmethod
    def of(cls, model: Model, max_length: int, device: str, precision: Any) -> Source:
        """That of `model` with its present weights. `precision` overrides its own."""
        settings = replace(model._settings, device=device)
        if precision is not None:
            settings = replace(settings, precision=as_precision(precision))
        target = (model._cache and model._cache.ahead) or backend_of(device)
        block = _GPU_BLOCK if target.cost_model.is_simt else _BLOCK
        weights = {name: model.constant(name) for name in model.graph.constants}
        capacity = -(-max_length // block) * block
        return cls(interface_of(model.graph), weights, settings, capacity, block, target)

    def traits(self) -> tuple[Any, ...]:
        """The fields of `saved.Traits`."""
        declared = map(self.interface.declared, (0, 1))
        return *declared, self.interface.may_pad, self.block, self.target.cost_model.is_simt

    def is_padded(self, count: int) -> bool:
        """Whether the program for `count` new tokens is the same for a whole block of starts."""
        return count == 1 and self.interface.may_pad

    def program(self, batch: int, numbers: Sequence[int]) -> Program:
        """Traces and lowers the program that serves these sizes, and others like them."""
        COUNTERS.traces += 1
        with tracing(numbers) as trace:
            trace.precision, trace.device = self.settings.precision, self.settings.device
            trace.has_block_dots = self.target.cost_model.has_block_dots
            try:
                inputs, outputs = _Step(self, batch, numbers[0]).traced()
            except GraphBreak:
                refuse("one of its shapes or branches depends on the values of its inputs")
            donations = {n: n + 1 for n in range(1, len(outputs))}
            graph = replace(graph_of(inputs, outputs, trace.guards), donations=donations)
            # What a failed step has written lies past the cached length, so it need not be undone.
            plan = Plan(replace(graph, is_atomic=False), backend_of(self.settings.device))
        most = self.capacity // self.block if self.is_padded(numbers[0]) else self.capacity - 1
        room = (1, most) if numbers[0] == 1 else None
        conditions = (sizes := SizeCompiler()).shape(trace.guards.conditions)
        return Program(plan, sizes.program(), conditions, room)


class _Step:
    """One trace of the model."""

    def __init__(self, source: Source, batch: int, count: int) -> None:
        self._source, self._interface, self._batch = source, source.interface, batch
        self._new = const(1) if count == 1 else Symbol(0, 2)
        self._count = from_expr(self._new)
        self._inputs: list[Node] = [Input((const(batch), self._new), INT64), Input((), INT64)]
        self._start: Any
        if source.is_padded(count):
            self._start = Value(self._inputs[1])[()]
            self._total = from_expr(Symbol(1, 1)) * source.block
        else:
            self._start = from_expr(Symbol(1, 0))
            self._total = self._start + self._count
        self._buffers: dict[Cache, Value] = {}

    def traced(self) -> tuple[list[Node], list[Node]]:
        """The inputs and the outputs."""
        interface, source = self._interface, self._source
        with name_scope(Origin("decoder")):
            given = self._feeds()
        tracer = _Tracer(source.settings.converters, given, source.constants)
        shared = {cache.past.name: cache for cache in interface.caches if cache.is_shared}
        for node in interface.nodes:
            for name in shared.keys() & node.inputs:
                tracer.define(name, self._shared_buffer(shared[name], node, tracer))
            tracer.add(node)
        presents = {cache: tracer[cache.present] for cache in interface.caches}
        with name_scope(Origin("decoder")):
            logits, buffers = self._appended(self._last(tracer[interface.logits]), presents, given)
        if isinstance(self._new, Symbol):
            logits = narrowed(logits, self._new, set(ancestors(buffers)))
        inputs = [*self._inputs, *(node_of(self._buffers[cache]) for cache in interface.caches)]
        return inputs, [logits, *buffers]

    def _feeds(self) -> dict[str, Any]:
        interface, batch, count, start = self._interface, self._batch, self._count, self._start
        last = jl.compute((batch,), lambda _: start + count - 1, INT64)
        given = {LAST_POSITIONS: last, TOTAL_LENGTH: full((), self._total, INT64)}
        given[interface.ids.name] = jl.cast(Value(self._inputs[0]), interface.ids.dtype or INT64)
        numbers = {"branch": True, "total": self._total, "start": start, "one": 1}

        def feed(role: str, info: TensorInfo) -> Value:
            rank = 2 if info.shape is None else len(info.shape)
            if role in numbers:
                return full((1,) * min(rank, 1), numbers[role], info.dtype)
            if role == "last":
                return jl.compute((batch, 1)[:rank], lambda *_: start + count - 1, info.dtype)
            if role == "mask":
                return full((batch, self._total), 1, info.dtype)
            shape = (batch, count)[-rank:]
            if role == "zeros":
                return full(shape, 0, info.dtype)
            return jl.compute(shape, lambda *i: start + i[-1], info.dtype)

        given |= {x.name: feed(role, x) for role, own in interface.others.items() for x in own}
        for cache in (cache for cache in interface.caches if not cache.is_shared):
            buffer = self._buffer(cache, cache.past.shape or ())
            given[cache.past.name] = Value(_filled(buffer, cache.axis, start))
        return given

    def _buffer(self, cache: Cache, declared: Sequence[Any]) -> Value:
        sizes = {cache.batch_axis: self._batch, cache.axis: self._source.capacity}
        shape = tuple(const(sizes.get(axis, size)) for axis, size in enumerate(declared))
        assert cache.past.dtype is not None
        return self._buffers.setdefault(cache, Value(Input(shape, cache.past.dtype)))

    def _shared_buffer(self, cache: Cache, node: OnnxNode, tracer: _Tracer) -> Value:
        """Exporters may leave the size of a head open, so it is taken from the queries."""
        heads, own = node.attributes["num_heads"], node.attributes["kv_num_heads"]
        is_packed = not node.inputs[1]
        features = tracer[node.inputs[0]].shape[-1] // (heads + 2 * own * is_packed)
        buffer = self._buffer(cache, (0, own, 0, int(features)))
        current().buffers.add(node_of(buffer))
        return buffer

    def _last(self, logits: Any) -> Node:
        if not (isinstance(logits, Value) and jl.is_float(logits.dtype) and logits.ndim in (2, 3)):
            refuse(f"its output {self._interface.logits!r} holds no logits for each token")
        place = [logits.shape[1] - 1] * (logits.ndim - 2)
        shape = self._batch, logits.shape[-1]
        return node_of(jl.compute(shape, lambda n, word: logits[n, *place, word], logits.dtype))

    def _appended(
        self, logits: Node, presents: Mapping[Cache, Value], given: Mapping[str, Any]
    ) -> tuple[Node, list[Node]]:
        """The logits and the new buffers, once each concatenation has become a write."""
        joined = {node_of(x): cache for cache, x in presents.items() if not cache.is_shared}
        roots = [logits, *map(node_of, presents.values())]
        if not joined:
            return logits, roots[1:]
        pasts = [node_of(given[cache.past.name]) for cache in joined.values()]
        written: dict[Cache, Value] = {}

        def append(old: Node, present: Node) -> Node:
            cache = joined[old]
            written[cache] = self._write(cache, Value(present))
            return _filled(written[cache], cache.axis, self._total)

        (cloner := CacheReaders(roots, pasts, joined, append)).run()
        if len(written) < sum(not cache.is_shared for cache in presents):
            refuse("its present keys and values are not each a tensor of their own")
        buffers = (cloner.new(node_of(written.get(x, value))) for x, value in presents.items())
        return cloner.new(logits), list(buffers)

    def _write(self, cache: Cache, present: Value) -> Value:
        """The buffer of `cache`, with the new tokens' part of `present`."""
        buffer, axis = self._buffers[cache], cache.axis
        if present.shape != replaced(buffer.shape, axis, self._total):
            refuse(f"{cache.present!r} is not {cache.past.name!r} with the new tokens added")

        def step(*i: jl.Scalar) -> tuple[Any, jl.Scalar]:
            at = replaced(i, axis, self._start + i[axis])
            return at, present[at]

        return jl.scatter(buffer, replaced(buffer.shape, axis, self._count), step, "set")


def _filled(buffer: Value, axis: int, length: Any) -> Node:
    """A view of the first `length` places. Unlike `narrow`, it adds no guard on being empty."""
    source, extent = node_of(buffer), as_index(length)
    current().guards.decide(index.at_least(source.shape[axis], extent))
    shape = (*source.shape[:axis], extent, *source.shape[axis + 1 :])
    axes = tuple(map(index.variable, shape))
    return Compute(shape, source.dtype, axes, build.load(source, axes), **current().place())


class _Tracer(UnrollingTracer):
    def define(self, name: str, value: Value) -> None:
        """Feeds an input."""
        self._values[name] = value
