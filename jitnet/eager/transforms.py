"""Gradients of functions, with no Variables in sight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitnet import trees
from jitnet.compiler.dtypes import is_float
from jitnet.eager.arrays import zeros_like
from jitnet.eager.backward import along_tape, seed_for, through_trace
from jitnet.eager.base import TensorBase
from jitnet.eager.dispatch import Jit
from jitnet.eager.tape import RECORDING, recording
from jitnet.eager.tensors import Tensor, tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.lang.tracing import ACTIVE
from jitnet.lang.values import Value, as_value, elementwise


def value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives `f`'s result, a single number, and its gradient for some arguments.

    An argument may be a tensor, an array, or a list, tuple or dict of them. No `.grad` changes.
    """
    places = [argnums] if isinstance(argnums, int) else list(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(0 <= place < len(args) for place in places):
            raise ArgumentError(f"argnums is {argnums}, but there are {len(args)} arguments")
        leaves, structure = trees.flatten([args[place] for place in places])
        leaves = [x if isinstance(x, TensorBase) else tensor(x) for x in leaves]
        if wrong := [x.dtype for x in leaves if not is_float(x.dtype)]:
            raise DTypeError(f"only floats have gradients, but an argument holds {wrong[0]}")

        def call(marked: Sequence[Any]) -> Any:
            chosen = dict(zip(places, trees.unflatten(structure, marked), strict=True))
            with recording(True):
                output = f(*(chosen.get(place, arg) for place, arg in enumerate(args)), **kwargs)
            if not isinstance(output, TensorBase) or output.size != 1:
                raise ShapeError(
                    f"a differentiated function must return one number, not {output!r}"
                )
            return output

        output, shares = (_eagerly if ACTIVE.get() is None else _in_trace)(call, leaves)
        found = trees.unflatten(structure, shares)
        return output, found[0] if isinstance(argnums, int) else tuple(found)

    fused = Jit(differentiated)

    @functools.wraps(f, updated=())
    def either(*args: Any, **kwargs: Any) -> Any:
        # The tape does not record its own walk, so a gradient of a gradient goes through a trace.
        nested = any(isinstance(x, TensorBase) and x._tracked for x in trees.flatten(args)[0])
        return (fused if nested and RECORDING.get() else differentiated)(*args, **kwargs)

    return either


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Like `value_and_grad`, giving the gradient alone."""
    both = value_and_grad(f, argnums)
    return lambda *args, **kwargs: both(*args, **kwargs)[1]


def _eagerly(call: Callable[..., Any], leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
    variables = [Variable(leaf) for leaf in leaves]
    output = call(variables)
    found = along_tape(output, seed_for(output, None), retain=True) if output._tracked else {}
    return output.detach(), [found[v] if v in found else zeros_like(v.detach()) for v in variables]


def _in_trace(call: Callable[..., Any], leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
    trace = ACTIVE.get()
    assert trace is not None
    marks = [elementwise(lambda x: x, as_value(leaf)) for leaf in leaves]
    nodes = [mark.node for mark in marks]
    trace.leaves.update(dict.fromkeys(nodes))
    try:
        output = call([Tensor(mark, trace.device) for mark in marks])
        found = through_trace(output, seed_for(output, None), nodes)
    finally:
        for node in nodes:
            del trace.leaves[node]
    pairs = zip(nodes, leaves, strict=True)
    return output, [
        Tensor(Value(found[n]), trace.device) if n in found else zeros_like(x) for n, x in pairs
    ]
