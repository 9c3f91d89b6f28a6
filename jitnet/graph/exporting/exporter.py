"""`export`: from a net and its examples to a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx

from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Constant, Input, Node, ancestors
from jitnet.eager.ops import rng
from jitnet.errors import ArgumentError, UnsupportedError
from jitnet.graph.exporting import interface, owners
from jitnet.graph.exporting.builder import Builder, Wire, declared, names_read
from jitnet.graph.exporting.dimensions import declared_shape, if_sizes_fit, read_sizes
from jitnet.graph.exporting.interface import DynamicAxes
from jitnet.graph.exporting.recording import Recording, Subject
from jitnet.graph.exporting.translation import Translator
from jitnet.graph.exporting.writing import write
from jitnet.graph.io.writer import check_target
from jitnet.lang.scalars import Scalar
from jitnet.lang.tracing import Trace
from jitnet.lang.values import Value, node_of
from jitnet.nn.checkpoints import sources_of
from jitnet.nn.module import Module
from jitnet.runtime.devices import backend_of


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
    inputs, held = interface.inputs_of(net, examples), owners.owners_of(net)
    sources = sources_of(owner for _, owner in held if isinstance(owner, Module))
    check_target(path, sources)
    subject = Subject(net, examples, inputs, interface.dynamic_labels(inputs, dynamic_axes))
    names = owners.weight_names(held)
    with owners.evaluating(held):
        subject.settle(insist=dynamic_axes is not None)
        nonempty = subject.nonempty_conditions()
        with subject.recorded(subject.numbers) as recording:
            graph, arrays = _translate(subject, recording, names, nonempty)
    write(path, graph, arrays, sources)


def _translate(
    subject: Subject, recording: Recording, names: Mapping[int, str], nonempty: list[Expr]
) -> tuple[onnx.GraphProto, dict[str, Array]]:
    trace, outputs = recording.trace, _outputs(subject, recording.result)
    conditions = [*trace.guards.conditions, *nonempty]
    _refuse_writes(trace, names)
    inputs = {x.name: node for x, node in zip(subject.inputs, recording.inputs, strict=True)}
    names = dict(zip(names, interface.distinct(names.values(), [*inputs, *outputs]), strict=True))
    builder = Builder([*inputs, *outputs, *names.values()])
    writer = Translator(builder, list(outputs.values()), trace.calls)
    writer.wires.update({node: Wire(builder, name, node.dtype) for name, node in inputs.items()})
    for node, owner, array in _weights(trace, list(outputs.values())):
        writer.wires[node] = builder.constant(array, name=names.get(id(owner)))
    checks = read_sizes(writer, subject, inputs, conditions)
    results = if_sizes_fit(writer, [writer.wire(node) for node in outputs.values()], checks)

    def described(nodes: Mapping[str, Node]) -> list[onnx.ValueInfoProto]:
        return [
            declared(Wire(builder, name, node.dtype), declared_shape(node, subject))
            for name, node in nodes.items()
        ]

    graph = builder.finish(described(inputs), described(outputs), results)
    read = set(names_read(graph.node))
    return graph, {name: array for name, array in builder.arrays.items() if name in read}


def _outputs(subject: Subject, result: Any) -> dict[str, Node]:
    named = interface.outputs_of(subject.net, result)
    for name, leaf in named:
        if not (interface.is_tensor(leaf) or isinstance(leaf, Value | Scalar | int | float)):
            raise ArgumentError(f"the net must return tensors, but {name} is {type(leaf).__name__}")
    if not named:
        raise ArgumentError("the net must return at least one tensor; is a `return` missing?")
    names = interface.distinct((name for name, _ in named), (x.name for x in subject.inputs))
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
    """Each node that holds numbers from outside, the object that they are from, and the numbers."""
    host, captured = backend_of("cpu"), {node: owner for owner, node in trace.captured.values()}
    for node in ancestors(outputs):
        if isinstance(node, Constant):
            yield node, captured.get(node, node.array), node.array
        elif isinstance(node, Input) and (owner := captured.get(node)) is not None:
            yield node, owner, host.read(owner._on(host)) if hasattr(owner, "_on") else owner
