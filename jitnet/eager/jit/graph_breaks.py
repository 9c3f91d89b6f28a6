"""Calling Python in the middle of a jitted function.

The function is traced once, and its graph is cut at each such call. What one plan has computed
and a later one needs is handed on, so nothing is computed twice. Only the last plan gives results
and writes, so a call that raises on the way still commits nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.clone import clone_node
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import Expr, Load
from jitnet.compiler.ir.graph import (
    Constant,
    GetResult,
    Input,
    Node,
    ScanOutput,
    ancestors,
    source_of,
)
from jitnet.compiler.pipeline import graph_of
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import ShapeEnv, ShapeGuards
from jitnet.eager.base import TensorBase
from jitnet.lang.tracing import ACTIVE, HostCall, trace_error
from jitnet.lang.values import Value, node_of
from jitnet.runtime.plan import Executable, Plan

OnArrays = Callable[[list[Array]], Sequence[Array]]


def host_callback(function: OnArrays, tensors: Sequence[TensorBase]) -> list[Any]:
    """What `function` makes of the tensors' elements, with no history. Under `jit`, at each call.

    It must not write to the arrays that it gets, and gives one of the same form for each.
    """
    tensor = TensorBase._concrete
    if (trace := ACTIVE.get()) is None:
        arrays = function([x._host() for x in tensors])
        return [tensor._of_array(a, x.device) for a, x in zip(arrays, tensors, strict=True)]
    if trace.scope is not None:
        raise trace_error("the host cannot be called inside jl.loop")
    sent = [node_of(x) for x in tensors]
    received: list[Node] = [Input(node.shape, node.dtype) for node in sent]
    trace.host_calls.append(HostCall(function, sent, received))
    return [tensor(Value(node), trace.device) for node in received]


class Leg(NamedTuple):
    """A plan whose first `sent` outputs go through `function`. All then join the inputs."""

    plan: Plan
    function: OnArrays
    sent: int


def legs_of(
    host_calls: Sequence[HostCall],
    guards: ShapeGuards,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    backend: Backend,
) -> tuple[list[Leg], Plan]:
    """The plans that lead up to each of a trace's host calls, and the one that ends it."""
    legs, waiting = [], [*(node for call in host_calls for node in call.sent), *outputs]
    for call in host_calls:
        sent, waiting = waiting[: len(call.sent)], waiting[len(call.sent) :]
        handed = {node: Input(node.shape, node.dtype) for node in _shared(sent, waiting)}
        plan = Plan(graph_of(inputs, [*sent, *handed], guards), backend)
        legs.append(Leg(plan, call.function, len(sent)))
        inputs, waiting = [*inputs, *call.received, *handed.values()], substituted(handed, waiting)
    return legs, Plan(graph_of(inputs, waiting, guards), backend)


def _shared(first: Sequence[Node], second: Sequence[Node]) -> list[Node]:
    """The values that are computed on the way to `first`, and from which `second` goes on."""
    early = set(ancestors(first))
    # A loop or a scan runs once, so all of its results are made together.
    parts = [
        n
        for n in ancestors(second)
        if isinstance(n, GetResult | ScanOutput) and n.producer in early
    ]
    early.update(parts)
    reached = ancestors(second, lambda node: node not in early)
    return [node for node in reached if node in early and not isinstance(node, Input | Constant)]


def substituted(stand_ins: Mapping[Node, Node], roots: Sequence[Node]) -> list[Node]:
    """Copies of `roots` that read `stand_ins` in place of the nodes that those stand for."""
    new: dict[Node, Node] = dict(stand_ins)
    done: dict[Expr, Expr] = {}

    def change(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load):
            return build.load(new[source_of(old)], tuple(args[:-1]), args[-1])
        return rebuild(old, args)

    def rewritten(expr: Expr) -> Expr:
        return rewrite([expr], change, enter=lambda part: part.reads, done=done)[0]

    for node in ancestors(roots, lambda node: node not in stand_ins):
        if isinstance(node, Input | Constant):
            new.setdefault(node, node)
        elif node not in stand_ins:
            new[node] = clone_node(node, rewritten, new.__getitem__, lambda scope: scope)
    return [new[root] for root in roots]


class Relay(Executable):
    """A binding that first runs the legs that lead up to its plan."""

    def __init__(self, legs: Sequence[Leg], plan: Plan, sizes: ShapeEnv) -> None:
        self._legs = [(leg, Executable(leg.plan, sizes)) for leg in legs]
        super().__init__(plan, sizes)

    def __call__(self, inputs: list[Storage]) -> list[Storage]:
        backend = self.plan.backend
        for leg, binding in self._legs:
            outputs = binding(inputs)
            arrays = leg.function([backend.read(x) for x in outputs[: leg.sent]])
            outputs[: leg.sent] = map(backend.write, arrays)
            inputs = inputs + outputs
        return super().__call__(inputs)
