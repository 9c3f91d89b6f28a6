"""Graph breaks: points where a plan ends so that Python can act, and another plan goes on.

There are two causes. A host callback, such as an all-reduce, splits one traced graph. A shape that
depends on data ends the trace, and the function is traced again with that value known. Either way
the earlier plan hands on its expensive results, so that no reduction or GEMM runs twice, and the
later one recomputes the elementwise work in between. Only the last plan has effects.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import Expr, Fold, Load, Reduce, walk
from jitnet.compiler.ir.graph import (
    Compute,
    Constant,
    CustomVJP,
    GetResult,
    Input,
    Node,
    ScanOutput,
    Scatter,
    Sort,
    ancestors,
    clone_node,
    source_of,
)
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import ShapeEnv, ShapeGuards
from jitnet.eager.base import TensorBase
from jitnet.lang.tracing import ACTIVE, HostCall, trace_error
from jitnet.lang.values import Value, node_of
from jitnet.runtime.plan import Executable, Plan
from jitnet.runtime.planning import plan_for

OnArrays = Callable[[list[Array]], Sequence[Array]]


def host_callback(function: OnArrays, tensors: Sequence[TensorBase]) -> list[Any]:
    """Apply `function` to the tensors' elements; under `jit`, at each call. No gradient flows.

    It must not write to its arrays, and must return one of the same shape and type for each.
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


def expensive_ancestors(roots: Sequence[Node]) -> list[Node]:
    """The tensors on the way to `roots` that are worth handing on, in the order of the trace."""
    return [node for node in ancestors(roots) if node.scope is None and _is_expensive(node)]


def _is_expensive(node: Node) -> bool:
    if isinstance(node, Compute):
        return any(isinstance(expr, Reduce | Fold) for expr in walk([node.body]))
    if isinstance(node, GetResult):
        return not isinstance(node.sources[0], CustomVJP)
    return isinstance(node, Scatter | Sort | ScanOutput)


def placeholders(available: Collection[Node], roots: Sequence[Node]) -> dict[Node, Node]:
    """A new input for each of the `available` nodes at which the computation of `roots` starts."""
    reached = ancestors(roots, lambda node: node not in available)
    return {node: Input(node.shape, node.dtype) for node in reached if node in available}


def substituted(replacements: Mapping[Node, Node], roots: Sequence[Node]) -> list[Node]:
    """Clones of `roots` that read each replacement in place of its key."""
    if not replacements:
        return list(roots)
    new: dict[Node, Node] = dict(replacements)
    done: dict[Expr, Expr] = {}

    def change(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load):
            return build.load(new[source_of(old)], tuple(args[:-1]), args[-1])
        return rebuild(old, args)

    def rewritten(expr: Expr) -> Expr:
        return rewrite([expr], change, enter=lambda part: part.reads, done=done)[0]

    for node in ancestors(roots, lambda node: node not in replacements):
        if isinstance(node, Input | Constant):
            new.setdefault(node, node)
        elif node not in replacements:
            new[node] = clone_node(node, rewritten, new.__getitem__, lambda scope: scope)
    return [new[root] for root in roots]


class Callback(NamedTuple):
    """A plan whose first `sent` outputs go through `function`. All become inputs of later plans."""

    plan: Plan
    function: OnArrays
    sent: int


def split_at_callbacks(
    host_calls: Sequence[HostCall],
    guards: ShapeGuards,
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    backend: Backend,
    **fields: Any,
) -> tuple[list[Callback], Plan]:
    """The plan that leads up to each host call, and one for `outputs` whose graph has `fields`."""
    callbacks, rest = [], [*(node for call in host_calls for node in call.sent), *outputs]
    for call in host_calls:
        sent, rest = rest[: len(call.sent)], rest[len(call.sent) :]
        before = set(ancestors(sent))  # a loop or a scan runs once, and makes all of its results
        results = (n for n in expensive_ancestors(rest) if isinstance(n, GetResult | ScanOutput))
        available = {*expensive_ancestors(sent), *(n for n in results if n.sources[0] in before)}
        handed = placeholders(available, rest)
        plan = plan_for(inputs, [*sent, *handed], guards, backend)
        callbacks.append(Callback(plan, call.function, len(sent)))
        inputs, rest = [*inputs, *call.received, *handed.values()], substituted(handed, rest)
    return callbacks, plan_for(inputs, rest, guards, backend, **fields)


class WithCallbacks(Executable):
    """An executable that first runs the plans and host callbacks that precede its own plan."""

    def __init__(self, callbacks: Sequence[Callback], plan: Plan, sizes: ShapeEnv) -> None:
        self._callbacks = [(callback, Executable(callback.plan, sizes)) for callback in callbacks]
        super().__init__(plan, sizes)

    def __call__(
        self, inputs: list[Storage], recycled: Mapping[int, Storage] | None = None
    ) -> list[Storage]:
        return super().__call__(self.last_inputs(inputs), recycled)

    def last_inputs(self, inputs: list[Storage]) -> list[Storage]:
        """Runs all that precedes its own plan, and returns the inputs of that."""
        backend = self.plan.backend
        for (_, function, sent), executable in self._callbacks:
            outputs = executable(inputs)
            outputs[:sent] = map(backend.write, function([backend.read(x) for x in outputs[:sent]]))
            inputs = inputs + outputs
        return inputs
