"""`grad` and `value_and_grad`: gradients as function transforms, as in JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.compiler.autodiff.reverse import dependents
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import serials
from jitnet.compiler.ir.graph import ancestors
from jitnet.eager.autograd.backward import along_tape, seed_for, through_trace
from jitnet.eager.autograd.tape import RECORDING, Edge, TapeNode, recording
from jitnet.eager.base import TensorBase
from jitnet.eager.ops.arrays import zeros_like
from jitnet.eager.tensors import Tensor, tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, DTypeError, GradientError, ShapeError
from jitnet.lang.tracing import ACTIVE, current, trace_error
from jitnet.lang.values import Value, as_value, elementwise, node_of
from jitnet.utils import pytree

_USED_DIRECTLY = (
    "the function reaches a Variable that it is differentiated for other than through its "
    "argument, as a module's forward does: call backward() and read .grad, or pass "
    "variable.detach() to get the gradient through the argument alone"
)


def value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives `f`'s result, a single number, and its gradient for some arguments.

    An argument may be a tensor, an array, or a list, tuple or dict of them. No `.grad` changes.
    Both results can be differentiated again.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if len(set(positions)) != len(positions):
        raise ArgumentError(f"argnums names an argument twice: {argnums}")

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(0 <= n < len(args) for n in positions):
            raise ArgumentError(f"argnums is {argnums}, but there are {len(args)} arguments")
        chosen = _as_tensors([args[n] for n in positions], beside=(args, kwargs))
        leaves, structure = pytree.flatten(chosen)

        def call(marks: Sequence[Any]) -> Any:
            marked = dict(zip(positions, pytree.unflatten(structure, marks), strict=True))
            with recording(True):
                output = f(*(marked.get(n, arg) for n, arg in enumerate(args)), **kwargs)
            return _one_float(output)

        differentiate = _eagerly if ACTIVE.get() is None else _in_trace
        output, cotangents = differentiate(call, leaves)
        found = pytree.unflatten(structure, cotangents)
        return output, found[0] if isinstance(argnums, int) else tuple(found)

    return differentiated


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Like `value_and_grad`, giving the gradient alone."""
    both = value_and_grad(f, argnums)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def _one_float(output: Any) -> TensorBase:
    if not isinstance(output, TensorBase) or output.size != 1:
        came = f"the shape {output.shape}" if isinstance(output, TensorBase) else repr(output)
        raise ShapeError(f"a differentiated function must give a tensor of one number, not {came}")
    if not is_float(output.dtype):
        raise DTypeError(f"a differentiated function must give a float, not {output.dtype}")
    return output


def _as_tensors(tree: Any, beside: Any) -> Any:
    """`tree` with float tensors. Arrays and numbers go to the device of the tensors `beside`."""
    if any(isinstance(x, Value) for x in pytree.flatten(tree)[0]):
        raise trace_error("jn.grad takes tensors, so use it outside the op or under @jn.jit")
    devices = (x.device for x in pytree.flatten(beside)[0] if isinstance(x, TensorBase))
    device = next(devices, "cpu")
    tensors = pytree.map_leaves(
        lambda x: x if isinstance(x, TensorBase) else tensor(x, None, device), tree
    )
    for x in pytree.flatten(tensors)[0]:
        if not is_float(x.dtype):
            raise DTypeError(f"only floats have gradients, but an argument holds {x.dtype}")
    return tensors


def _eagerly(call: Callable[..., Any], leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
    marks = [_marked(leaf) for leaf in leaves]
    start = next(serials)
    output = call(marks)
    own = {mark._edge for mark, leaf in zip(marks, leaves, strict=True) if not leaf._tracked}
    ends = _ends(output, start) if output._tracked else set()
    if {id(end) for end in ends} & {id(leaf) for leaf in leaves if isinstance(leaf, Variable)}:
        raise GradientError(_USED_DIRECTLY)
    # The walk is recorded too if something beyond this call could ask for its gradient.
    nested = RECORDING.get() and not ends <= own
    found = {}
    with recording(nested):
        if output._tracked:
            found = along_tape(output, seed_for(output, None), retain=True, after=start)
    cotangents = [found[x._edge] if x._edge in found else zeros_like(x.detach()) for x in marks]
    return output if nested else output.detach(), cotangents


def _marked(x: TensorBase) -> Any:
    """`x` behind an identity node of its own, which avoids perturbation confusion."""
    parents = [x._edge or x] if x._tracked else []
    return x.detach()._link(TapeNode(lambda seeds: [seeds[0] for _ in parents], parents, x.device))


def _ends(output: TensorBase, after: int) -> set[Any]:
    """The Variables, and the edges no newer than the serial `after`, that `output` depends on."""
    pending, seen, ends = [output._edge or output], set(), set()
    while pending:
        target = pending.pop()
        if not isinstance(target, Edge) or target.node.serial <= after:
            ends.add(target)
        elif target.node not in seen:
            seen.add(target.node)
            pending += target.node.parents
    return ends


def _refuse_direct_use(leaves: Sequence[Any], output: TensorBase, start: int) -> None:
    """Raise if a node newer than `start` reads one of the Variables in `leaves` directly."""
    trace = current()
    with recording(True):
        root = node_of(output)
    owners = {node: owner for node, owner in trace.leaves.items() if isinstance(owner, Variable)}
    active = dependents(list(ancestors([root])), owners) if owners else ()
    sources = [root, *(source for node in active if node.serial > start for source in node.sources)]
    used = {id(owners[node]) for node in sources if node in owners}
    if used & set(map(id, leaves)):
        raise GradientError(_USED_DIRECTLY)
    if used:  # an operand of a jitted function may be one of those Variables
        trace.as_variables.update(node_of(x) for x in leaves if x._may_be_variable())


def _in_trace(call: Callable[..., Any], leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
    trace = current()
    nodes = [node_of(elementwise(lambda x: x, as_value(leaf))) for leaf in leaves]
    marks = {node: Tensor(Value(node), trace.device) for node in nodes}
    trace.leaves.update(dict.fromkeys(nodes))
    start = next(serials)
    try:
        output = call(list(marks.values()))
        _refuse_direct_use(leaves, output, start)
        found = through_trace(output, seed_for(output, None), nodes)
    finally:
        for node in nodes:
            del trace.leaves[node]
    cotangents = {node: Tensor(Value(cotangent), trace.device) for node, cotangent in found.items()}
    return output, [cotangents[n] if n in cotangents else zeros_like(marks[n]) for n in marks]
