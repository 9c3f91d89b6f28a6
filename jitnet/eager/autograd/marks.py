"""Marks the arguments that a function is differentiated for, on the tape or in a trace.

Each goes behind an identity of its own, which avoids perturbation confusion.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitnet.compiler.autodiff.reverse import dependents
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import serials
from jitnet.compiler.ir.graph import Node, ancestors
from jitnet.eager.autograd.tape import RECORDING, TapeNode, recording
from jitnet.eager.base import TensorBase, stopped
from jitnet.eager.jit.dispatch import for_caller
from jitnet.eager.tensors import tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, DTypeError, GradientError
from jitnet.lang.tracing import current
from jitnet.lang.values import Value, as_value, elementwise, node_of
from jitnet.utils import pytree

USED_DIRECTLY = (
    "the function reaches a Variable that it is differentiated for other than through its "
    "argument, as a module's forward does: run the module by jn.functional_call, call backward() "
    "and read .grad, or pass variable.detach() to get the gradient through the argument alone"
)
_MARKED: dict[Node | None, Any] = {}
"""For each mark of an open call, the tensor that the outermost call was given in its place."""


def positions_of(argnums: int | Sequence[int], count: int | None = None) -> list[int]:
    """The positions that `argnums` names; counted from the front, if there are `count` of them."""
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(n, int) for n in positions):
        raise ArgumentError(f"argnums is an integer or a tuple of them, not {argnums!r}")
    if count is not None:
        if not all(-count <= n < count for n in positions):
            raise ArgumentError(f"argnums is {argnums}, but there are {count} arguments")
        positions = [n % count for n in positions]
    if len(set(positions)) != len(positions):
        raise ArgumentError(f"argnums names an argument twice: {argnums}")
    return positions


def with_arguments(
    args: Sequence[Any], positions: Sequence[int], values: Sequence[Any]
) -> list[Any]:
    """`args` with `values` at `positions`."""
    chosen = dict(zip(positions, values, strict=True))
    return [chosen.get(n, arg) for n, arg in enumerate(args)]


def without_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    """A function's output and its auxiliary data, which is None without `has_aux`."""
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        came = f"{len(result)} items" if isinstance(result, tuple | list) else "a single result"
        raise ArgumentError(f"with has_aux, the function must give (output, aux), not {came}")
    return result[0], result[1]


def as_tensors(tree: Any, beside: Any) -> Any:
    """`tree` with float tensors. Arrays and numbers go to the device of the tensors `beside`."""
    devices = (x.device for x in pytree.flatten(beside)[0] if isinstance(x, TensorBase))
    device = next(devices, "cpu")
    tensors = pytree.map_leaves(
        lambda x: x if x is None or isinstance(x, TensorBase) else tensor(x, None, device), tree
    )
    require_floats(pytree.flatten_present(tensors)[0])
    return tensors


def require_floats(leaves: Sequence[Any]) -> None:
    """Raise unless each of `leaves` is a tensor of floats."""
    for x in leaves:
        if not (isinstance(x, TensorBase | Value) and is_float(x.dtype)):
            held = getattr(x, "dtype", f"a {type(x).__name__}")
            raise DTypeError(f"only floats have gradients, but an argument holds {held}")


def marked(x: TensorBase) -> Any:
    """`x` behind an identity node of its own on the tape."""
    parents = [x._edge or x] if x._tracked else []
    return x.detach()._link(TapeNode(lambda seeds: [seeds[0] for _ in parents], parents, x.device))


def trace_marked(
    call: Callable[[list[Node]], tuple[Any, Any]], leaves: Sequence[Any]
) -> tuple[list[Node], Any, Any]:
    """Trace `call` on marks of `leaves`. Gives the marks, its output, and its auxiliary data."""
    trace = current()
    marks = [node_of(elementwise(lambda x: x, as_value(leaf))) for leaf in leaves]
    leaves = [_MARKED.get(traced_node(x), x) for x in leaves]
    trace.leaves.update(dict.fromkeys(marks))
    _MARKED.update(zip(marks, leaves, strict=True))
    start = next(serials)
    try:
        with recording(True):
            output, aux = call(marks)
            roots = [node_of(y) for y in pytree.flatten(output)[0] if y is not None]
        _refuse_direct_use(leaves, roots, start)
    finally:
        for mark in marks:
            del trace.leaves[mark], _MARKED[mark]
    return marks, output, aux


def _refuse_direct_use(leaves: Sequence[Any], roots: Sequence[Node], start: int) -> None:
    """Raise if a node newer than `start` reads one of the Variables in `leaves` directly."""
    trace = current()
    owners = {node: owner for node, owner in trace.leaves.items() if isinstance(owner, Variable)}
    active = dependents(list(ancestors(roots)), owners) if owners else ()
    read = (source for node in active if node.serial > start for source in node.sources)
    used = {id(owners[node]) for node in (*roots, *read) if node in owners}
    if used & set(map(id, leaves)):
        raise GradientError(USED_DIRECTLY)
    if used:  # an operand of a jitted function may be one of those Variables
        operands = (x for x in leaves if isinstance(x, TensorBase) and x._may_be_variable())
        trace.as_variables.update(node_of(x._data) for x in operands)


def traced_node(x: Any) -> Node | None:
    """The node that `x` holds, if it is a traced tensor or value."""
    value = x._data if isinstance(x, TensorBase) else x
    return node_of(value) if isinstance(value, Value) else None


def as_result(node: Node) -> Any:
    """`node` as a transform gives it to its caller: with no history, under `no_grad`."""
    return for_caller(Value(node) if RECORDING.get() else stopped(Value(node)))


def as_results(tree: Any) -> Any:
    """`tree` with `as_result` applied to its traced tensors."""
    return pytree.map_leaves(lambda x: as_result(node) if (node := traced_node(x)) else x, tree)
