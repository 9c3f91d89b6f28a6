"""`vjp`: a function's value, and a function that maps its cotangents to those of its arguments.

Called eagerly, it keeps the traced graph and the call's inputs, as the tape does. The second
function clones that graph into a trace, so it can be transformed like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.compiler.ir.expr import Expr, Symbol
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.symbolic.intervals import LARGEST_SIZE
from jitnet.eager.autograd import marks
from jitnet.eager.autograd.record import RecordedCall
from jitnet.eager.autograd.tape import RECORDING, TapeNode, recording
from jitnet.eager.autograd.vjp import Pullback
from jitnet.eager.guards.observer import observing
from jitnet.eager.ops.arrays import zeros_like
from jitnet.eager.tensors import Tensor
from jitnet.eager.transforms import trees
from jitnet.eager.transforms.caching import transformed
from jitnet.eager.transforms.derivatives import Derivative, pulled
from jitnet.eager.transforms.inlining import assume_zero, inlined
from jitnet.eager.variables import Variable
from jitnet.errors import GradientError
from jitnet.lang.tracing import ACTIVE, current
from jitnet.lang.values import Value, node_of
from jitnet.utils import pytree

_Pull = Callable[[list[Any]], list[Any]]
"""Maps the cotangent of each tensor of the output, or None, to that of each of the arguments."""


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and its vector-Jacobian product as a function; with `has_aux`, also the aux.

    That function takes cotangents with the structure and the shapes of the output, where None
    stands for zeros, and gives a tuple with those of each argument. It may be called many times.
    """
    trees.require_callable(f)
    if ACTIVE.get() is None:
        primals = marks.as_tensors(primals, beside=primals)
        output, aux, pull = _eagerly(f, primals, bool(has_aux))
    else:
        primals = trees.with_tensors(primals)
        output, aux, pull = _in_trace(f, primals, bool(has_aux))
    structure = pytree.flatten_present(primals)[1]

    @functools.wraps(pull, assigned=(), updated=())
    def f_vjp(cotangents: Any) -> tuple[Any, ...]:
        found = pull(trees.aligned(cotangents, output, "cotangent"))
        return tuple(pytree.unflatten(structure, found))

    return output, f_vjp, *[aux] * has_aux


def _in_trace(f: Callable[..., Any], primals: Any, has_aux: bool) -> tuple[Any, Any, _Pull]:
    derivative = Derivative(f, primals, has_aux)
    outputs = [*map(Value, derivative.outputs)]

    def pull(cotangents: list[Any]) -> list[Any]:
        return _pull([*map(node_of, outputs)], cotangents, derivative.inputs)

    return derivative.as_output(derivative.outputs), derivative.aux, pull


def _pull(outputs: Sequence[Node], cotangents: Sequence[Any], inputs: Sequence[Node]) -> list[Any]:
    pairs = zip(outputs, cotangents, strict=True)
    given = [(y, trees.in_form_of(dy, y)) for y, dy in pairs if dy is not None]
    return [*map(marks.as_result, pulled(given, inputs))]


def _call(f: Callable[..., Any], has_aux: bool, args: Any, _: Any) -> tuple[Any, Any]:
    output, aux = marks.without_aux(f(*args), has_aux)
    return trees.differentiable(output), aux


def _eagerly(f: Callable[..., Any], primals: Any, has_aux: bool) -> tuple[Any, Any, _Pull]:
    leaves, structure = pytree.flatten_present(primals)
    marked = [marks.marked(x) for x in leaves]
    with recording(True):
        output, aux = transformed(_call, f, has_aux)(*pytree.unflatten(structure, marked))
    edges = [y._edge for y in pytree.flatten(output)[0] if y is not None]
    call = _recorded(edges, leaves)
    own = {x._edge for x, leaf in zip(marked, leaves, strict=True) if not leaf._tracked}

    def is_kept(parent: Any) -> bool:
        """Whether something beyond this call could ask for a gradient through `parent`."""
        return RECORDING.get() and parent is not None and parent not in own

    def passed_on(y: Any) -> Any:
        is_own = isinstance(y, Tensor) and y._edge and not any(map(is_kept, y._edge.node.parents))
        return y.detach() if is_own else y

    output, aux = pytree.map_leaves(passed_on, (output, aux))
    if call is None:
        return output, aux, functools.partial(_zeros, [x.detach() for x in leaves])
    device = next(edge.node.device for edge in edges if edge)
    saved = [
        _as_tensor(x.storage, x.parent if is_kept(x.parent) else None, device) for x in call.inputs
    ]
    positions = {id(x.parent): n for n, x in enumerate(call.inputs)}
    wanted = tuple(positions[id(x._edge)] for x in marked)
    seeded = tuple(edge and edge.number for edge in edges)
    first, lengths = _read_back(call)
    pull = transformed(_from_graph, call.pullback, wanted, seeded, first)
    return output, aux, functools.partial(pull, saved, lengths)


def _recorded(edges: Sequence[Any], leaves: Sequence[Any]) -> RecordedCall | None:
    """The call on the tape that `edges` come from, unless no output has a gradient."""
    found = None
    for node in {edge.node for edge in edges if edge}:
        if not isinstance(found := node.vjp, RecordedCall):
            found({})  # it refuses the gradient, and says why
        if {*map(id, node.parents)} & {id(x) for x in leaves if isinstance(x, Variable)}:
            raise GradientError(marks.USED_DIRECTLY)
    return found


def _zeros(like: Sequence[Any], _: Any) -> list[Any]:
    return [*map(zeros_like, like)]


def _as_tensor(storage: Any, parent: Any, device: str) -> Tensor:
    """A saved input, whose gradient goes to `parent`."""
    x = Tensor(storage, device)
    return x if parent is None else x._link(TapeNode(lambda seeds: [seeds[0]], [parent], device))


def _read_back(call: RecordedCall) -> tuple[int, list[Any]]:
    """The first symbol that is no axis of an input, and an empty array as long as each from there.

    Those are the sizes that graph breaks have read. As axes, they can be symbolic again.
    """
    axes = (x for node in call.pullback.inputs for x in node.shape)
    first = max((x.number + 1 for x in axes if isinstance(x, Symbol)), default=0)
    sizes = (n if 0 < n < LARGEST_SIZE else 0 for n in call.numbers[first:])
    return first, [np.empty((n, 0), bool) for n in sizes]


def _from_graph(
    pullback: Pullback,
    wanted: Sequence[int],
    seeded: Sequence[int | None],
    first: int,
    args: Any,
    _: Any,
) -> list[Any]:
    """The cotangents of the inputs `wanted`, from a clone of a recorded call's graph."""
    (saved, lengths, cotangents), trace = args, current()
    inputs = dict(zip(pullback.inputs, map(node_of, saved), strict=True))
    axes = [pair for x, y in inputs.items() for pair in zip(x.shape, y.shape, strict=True)]
    sizes: dict[Expr, Expr] = {old: new for old, new in axes if isinstance(old, Symbol)}
    sizes |= {Symbol(n, 0): node_of(x).shape[0] for n, x in enumerate(lengths, first)}
    given = [(n, dy) for n, dy in zip(seeded, cotangents, strict=True) if n is not None]
    with observing(False):
        assume_zero(pullback.equalities, sizes)
        outputs = inlined([pullback.outputs[n] for n, _ in given], inputs, sizes, trace.scope)
    return _pull(outputs, [dy for _, dy in given], [inputs[pullback.inputs[n]] for n in wanted])
