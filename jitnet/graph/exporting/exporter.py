"""`jn.export`: traces a net on its examples, translates the trace, and writes the ONNX file."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx

from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Constant, Input, Node, ancestors
from jitnet.eager.ops import rng
from jitnet.errors import ArgumentError, UnsupportedError
from jitnet.graph.exporting import captures, interface
from jitnet.graph.exporting.builder import ExportBuilder, OnnxValue, declared
from jitnet.graph.exporting.dimensions import declared_shape, if_sizes_fit, read_sizes
from jitnet.graph.exporting.interface import DynamicAxes
from jitnet.graph.exporting.net_tracer import NetTracer, OpenTrace
from jitnet.graph.exporting.translation import Translator
from jitnet.graph.io import external_data
from jitnet.graph.io.proto import nested_nodes
from jitnet.graph.io.writer import check_target, write_model
from jitnet.lang.scalars import Scalar
from jitnet.lang.tracing import Trace
from jitnet.lang.values import Value, node_of
from jitnet.nn.checkpoints import sources_of
from jitnet.nn.module import Module
from jitnet.runtime.devices import backend_of
from jitnet.utils.atomic import Sources

_ALIGNMENT = 1 << 16  # so that a runtime may mmap each weight


def export(
    net: Callable[..., Any],
    path: str | os.PathLike[str],
    *examples: Any,
    dynamic_axes: DynamicAxes | None = None,
) -> None:
    """Writes what `net(*examples)` computes in eval mode as an ONNX file.

    `net` is a module, a model, an op or any function of tensors. Axis 0 of each input is dynamic,
    unless `dynamic_axes` lists the axes instead, as in `{"ids": {0: "batch", 1: "length"}}`.
    """
    if not callable(net):
        raise ArgumentError(f"export takes a module, an op or a function, not {type(net).__name__}")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"export takes the path before the examples, not {type(path).__name__}")
    inputs, captured = interface.inputs_of(net, examples), captures.find(net)
    sources = sources_of(owner for _, owner in captured if isinstance(owner, Module))
    check_target(path, sources)
    tracer = NetTracer(net, examples, inputs, interface.dynamic_labels(inputs, dynamic_axes))
    names = captures.weight_names(captured)
    with captures.eval_mode(captured):
        tracer.resolve_axes(strict=dynamic_axes is not None)
        nonempty = tracer.nonempty_conditions()
        with tracer.trace(tracer.numbers) as opened:
            builder, graph = _translate(tracer, opened, names, nonempty)
    _write(path, builder, graph, sources)


def _write(
    path: str | os.PathLike[str], builder: ExportBuilder, graph: onnx.GraphProto, sources: Sources
) -> None:
    """Weights that exceed protobuf's limit go to a data file named by a hash of its contents."""
    arrays = builder.arrays
    too_large = external_data.is_needed(graph, arrays.values())
    large = {name: a for name, a in arrays.items() if too_large and a.nbytes > external_data.SMALL}
    digest = hashlib.sha256(repr([array.nbytes for array in large.values()]).encode())
    for array in large.values():
        digest.update(external_data.bytes_of(array))
    model = builder.model(graph, external=large)
    pending = [(x, large[x.name]) for x in model.graph.initializer if x.name in large]
    write_model(path, model, sources, pending, f".{digest.hexdigest()[:16]}.data", _ALIGNMENT)


def _translate(
    tracer: NetTracer, opened: OpenTrace, names: Mapping[int, str], nonempty: list[Expr]
) -> tuple[ExportBuilder, onnx.GraphProto]:
    trace, outputs = opened.trace, _outputs(tracer, opened.result)
    conditions = [*trace.guards.conditions, *nonempty]
    _refuse_writes(trace, names)
    inputs = {x.name: node for x, node in zip(tracer.inputs, opened.inputs, strict=True)}
    names = dict(zip(names, interface.distinct(names.values(), [*inputs, *outputs]), strict=True))
    builder = ExportBuilder([*inputs, *outputs, *names.values()])
    ctx = Translator(builder, list(outputs.values()), trace.calls)
    ctx.values.update({node: OnnxValue(builder, name, node.dtype) for name, node in inputs.items()})
    for node, owner, array in _weights(trace, list(outputs.values())):
        ctx.values[node] = builder.constant(array, name=names.get(id(owner)))
    checks = read_sizes(ctx, tracer, inputs, conditions)
    results = if_sizes_fit(ctx, [ctx.value(node) for node in outputs.values()], checks)

    def described(name: str, node: Node) -> onnx.ValueInfoProto:
        return declared(OnnxValue(builder, name, node.dtype), declared_shape(node, tracer))

    fed, fetched = ([described(*pair) for pair in side.items()] for side in (inputs, outputs))
    graph = builder.finish(fed, fetched, results)
    read = {name for node in nested_nodes(graph.node) for name in node.input}
    builder.arrays = {name: array for name, array in builder.arrays.items() if name in read}
    return builder, graph


def _outputs(tracer: NetTracer, result: Any) -> dict[str, Node]:
    named = interface.outputs_of(tracer.net, result)
    for name, leaf in named:
        if not (interface.is_tensor(leaf) or isinstance(leaf, Value | Scalar | int | float)):
            raise ArgumentError(f"the net must return tensors, but {name} is {type(leaf).__name__}")
    if not named:
        raise ArgumentError("the net must return at least one tensor; is a `return` missing?")
    names = interface.distinct((name for name, _ in named), (x.name for x in tracer.inputs))
    return {name: node_of(leaf) for name, (_, leaf) in zip(names, named, strict=True)}


def _refuse_writes(trace: Trace, names: Mapping[int, str]) -> None:
    for identity, _ in trace.writes:
        if identity.target is rng.KEY:
            raise UnsupportedError(
                "cannot export a net that draws random numbers in eval mode (jl.random with a "
                "fresh key, or dropout in training mode): the file would repeat one draw"
            )
        raise UnsupportedError(
            f"cannot export a net that writes to {names.get(id(identity.target), 'a Variable')} "
            "in eval mode: an ONNX file keeps no state"
        )


def _weights(trace: Trace, outputs: list[Node]) -> Iterator[tuple[Node, Any, Array]]:
    """Yields each constant or captured node, with the object that it came from and its data."""
    host, captured = backend_of("cpu"), {node: owner for owner, node in trace.captured.values()}
    for node in ancestors(outputs):
        if isinstance(node, Constant):
            yield node, captured.get(node, node.array), node.array
        elif isinstance(node, Input) and (owner := captured.get(node)) is not None:
            yield node, owner, host.read(owner._on(host)) if hasattr(owner, "_on") else owner
