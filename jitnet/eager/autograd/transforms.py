"""`grad` and `value_and_grad`: gradients as function transforms, as in JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import serials
from jitnet.compiler.ir.graph import Node
from jitnet.eager.autograd import marks
from jitnet.eager.autograd.backward import along_tape, seed_for, through_trace
from jitnet.eager.autograd.tape import RECORDING, Edge, recording
from jitnet.eager.base import TensorBase, stopped
from jitnet.eager.ops.arrays import zeros_like
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import DTypeError, GradientError, ShapeError
from jitnet.lang.tracing import ACTIVE, current, trace_error
from jitnet.lang.values import Value
from jitnet.utils import pytree

_Call = Callable[[Sequence[Any]], tuple[Any, Any]]


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `f`'s result, a single number, and its gradient for some arguments.

    An argument may be a tensor, an array, or a list, tuple or dict of them. No `.grad` changes.
    Both results can be differentiated again. With `has_aux`, `f` gives a pair, whose second item
    is only passed on: the result is then `((value, aux), gradient)`.
    """
    marks.positions_of(argnums)

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = marks.positions_of(argnums, len(args))
        chosen = [args[n] for n in positions]
        if any(isinstance(x, Value) for x in pytree.flatten(chosen)[0]):
            raise trace_error("jn.grad takes tensors, so use it outside the op or under @jn.jit")
        leaves, structure = pytree.flatten_present(marks.as_tensors(chosen, beside=(args, kwargs)))

        def call(marked: Sequence[Any]) -> tuple[Any, Any]:
            given = marks.with_arguments(args, positions, pytree.unflatten(structure, marked))
            with recording(True):
                output, aux = marks.without_aux(f(*given, **kwargs), has_aux)
            return _one_float(output), aux

        differentiate = _eagerly if ACTIVE.get() is None else _in_trace
        output, aux, cotangents = differentiate(call, leaves)
        found = pytree.unflatten(structure, cotangents)
        value = (output, aux) if has_aux else output
        return value, found[0] if isinstance(argnums, int) else tuple(found)

    return differentiated


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, giving the gradient alone, or with `has_aux`, `(gradient, aux)`."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def _one_float(output: Any) -> TensorBase:
    if not isinstance(output, TensorBase) or output.size != 1:
        came = f"the shape {output.shape}" if isinstance(output, TensorBase) else repr(output)
        raise ShapeError(f"a differentiated function must give a tensor of one number, not {came}")
    if not is_float(output.dtype):
        raise DTypeError(f"a differentiated function must give a float, not {output.dtype}")
    return output


def _eagerly(call: _Call, leaves: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
    marked = [marks.marked(leaf) for leaf in leaves]
    start = next(serials)
    output, aux = call(marked)
    own = {mark._edge for mark, leaf in zip(marked, leaves, strict=True) if not leaf._tracked}
    ends = _ends(output, start) if output._tracked else set()
    if {id(end) for end in ends} & {id(leaf) for leaf in leaves if isinstance(leaf, Variable)}:
        raise GradientError(marks.USED_DIRECTLY)
    # The walk is recorded too if something beyond this call could ask for its gradient.
    nested = RECORDING.get() and not ends <= own
    found = {}
    with recording(nested):
        if output._tracked:
            found = along_tape(output, seed_for(output, None), retain=True, after=start)
    cotangents = [found[x._edge] if x._edge in found else zeros_like(x.detach()) for x in marked]

    def passed_on(x: Any) -> Any:
        is_recorded = isinstance(x, TensorBase) and x._edge is not None
        return x.detach() if is_recorded and (not RECORDING.get() or _ends(x, start) <= own) else x

    return output if nested else output.detach(), pytree.map_leaves(passed_on, aux), cotangents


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


def _in_trace(call: _Call, leaves: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
    def as_tensor(node: Node) -> Tensor:
        return Tensor(Value(node), current().device)

    def passed_on(x: Any) -> Any:
        is_traced = isinstance(x, TensorBase) and type(x._data) is Value
        return Tensor(stopped(x._data), x.device) if is_traced and not RECORDING.get() else x

    nodes, output, aux = marks.trace_marked(lambda nodes: call([*map(as_tensor, nodes)]), leaves)
    found = through_trace(output, seed_for(output, None), nodes)
    cotangents = [as_tensor(found[n]) if n in found else zeros_like(as_tensor(n)) for n in nodes]
    output, aux, cotangents = pytree.map_leaves(passed_on, (output, aux, cotangents))
    return output, aux, cotangents
