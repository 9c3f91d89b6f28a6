"""The two autodiff drivers: one walks the eager tape, and one differentiates a traced graph."""

from __future__ import annotations

import heapq
from collections.abc import Collection
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.autodiff.reverse import dependents, gradients
from jitnet.compiler.ir.graph import Node, ancestors
from jitnet.eager.autograd.record import overwritten
from jitnet.eager.autograd.tape import Edge, TapeNode, recording
from jitnet.eager.base import OPERAND, RetraceWithVariables, TensorBase
from jitnet.eager.guards.observer import observing
from jitnet.eager.jit.commits import update
from jitnet.eager.jit.dispatch import builtin
from jitnet.errors import GradientError, ShapeError
from jitnet.lang.host_arrays import array_of
from jitnet.lang.tracing import ACTIVE, current
from jitnet.lang.values import Value, node_of

_NO_VARIABLE = (
    "this tensor does not depend on any Variable that requires a gradient; was it made "
    "under no_grad(), detached, returned by a jitted step that ran backward itself, or by a model "
    'that was loaded without mode="train"?'
)


@builtin
def accumulate(total: Value, cotangent: Value) -> Value:
    """The sum of two gradients."""
    return total + cotangent


@builtin
def cast_to(gradient: Value, dtype: Any) -> Value:
    """A gradient in the type of its tensor."""
    return jl.cast(gradient, dtype)


def seed_for(output: TensorBase, gradient: Any) -> TensorBase:
    """The cotangent that a backward pass starts from: `gradient`, or 1 for a scalar."""
    if gradient is None:
        if output.size != 1:
            raise ShapeError(
                f"backward() needs a gradient for a tensor of shape {output.shape}; only a single "
                "number, such as a loss, goes without"
            )
        gradient = np.ones((1,) * output.ndim, output.dtype)
    if not isinstance(gradient, TensorBase):
        gradient = TensorBase._concrete._of_array(array_of(gradient, output.dtype), output.device)
    if gradient.shape != output.shape:
        raise ShapeError(f"the gradient has shape {gradient.shape}, and its tensor {output.shape}")
    seed: TensorBase = gradient
    with recording(False):
        return seed if seed.dtype == output.dtype else cast_to(seed, output.dtype)


def along_tape(
    output: TensorBase, seed: TensorBase, *, retain: bool, after: int = 0
) -> dict[Any, TensorBase]:
    """Backpropagate from `output`, and return each Variable's gradient. Frees the tape by default.

    The walk also stops at the outputs of tape nodes that are no newer than the serial `after`.
    """
    found: dict[Any, TensorBase] = {}
    waiting: dict[TapeNode, dict[int, TensorBase]] = {}
    newest: list[tuple[int, TapeNode]] = []

    def send(target: Any, cotangent: TensorBase) -> None:
        table, key = found, target
        if isinstance(target, Edge) and target.node.serial > after:
            if target.node not in waiting:
                heapq.heappush(newest, (-target.node.serial, target.node))
            table, key = waiting.setdefault(target.node, {}), target.number
        cotangent = cotangent.to((target.node if isinstance(target, Edge) else target).device)
        table[key] = _added(table.get(key), cotangent)

    send(output._edge or output, seed.detach())
    while newest:
        _, node = heapq.heappop(newest)
        vjp, parents = node.vjp, node.parents
        if vjp is None:
            raise GradientError(
                "this graph was freed by an earlier backward(); compute the tensor again, or "
                "pass retain_graph=True the first time"
            )
        for parent, cotangent in zip(parents, vjp(waiting.pop(node)), strict=True):
            if cotangent is not None:
                send(parent, cotangent)
        if not retain:
            node.vjp, node.parents = None, ()
    return found


def through_trace(
    output: TensorBase, seed: TensorBase, leaves: Collection[Node]
) -> dict[Node, Node]:
    """The gradient of each of `leaves` that the traced `output` depends on."""
    with recording(True), observing(False):
        return gradients([(node_of(output), node_of(seed))], leaves, current().scope)


def backward(output: TensorBase, gradient: Any, retain: bool) -> None:
    """Adds the gradient of `output` to `.grad` of each variable that it depends on."""
    seed = seed_for(output, gradient)
    if ACTIVE.get() is None and not output._tracked:
        raise GradientError(_NO_VARIABLE)
    with recording(False), observing(False):
        if ACTIVE.get() is None:
            found = along_tape(output, seed, retain=retain)
        else:
            found = _of_traced_variables(output, seed, retain)
        for variable, cotangent in found.items():
            if variable.requires_grad:
                _add_to_grad(variable, cotangent)


def _add_to_grad(variable: Any, cotangent: TensorBase) -> None:
    update(variable, "grad", lambda: _added(variable.grad, cotangent))


def _added(total: TensorBase | None, cotangent: TensorBase) -> Any:
    return cotangent if total is None else accumulate(total, cotangent)


def _of_traced_variables(
    output: TensorBase, seed: TensorBase, retain: bool
) -> dict[Any, TensorBase]:
    with recording(True):
        root = node_of(output)  # which makes a variable a leaf, if it is the output itself
    owners = {leaf: owner for leaf, owner in current().leaves.items() if owner is not None}
    if not dependents([root], owners):
        raise GradientError(_NO_VARIABLE)
    if not retain:
        current().freed |= set(dependents(list(ancestors([root])), owners)) - owners.keys()
    found = through_trace(output, seed, owners)
    read = set(ancestors(found.values()))
    cotangents: dict[Any, TensorBase] = {}
    for leaf, gradient in found.items():
        owner = owners[leaf]
        if owner is OPERAND:
            raise RetraceWithVariables
        if owner._edge is not None:
            raise GradientError(
                "backward() under @jn.jit cannot reach what was computed outside it"
            )
        if leaf in read and node_of(owner._present()) is not leaf:
            raise overwritten(owner)
        cotangent = TensorBase._concrete(Value(gradient), owner.device)
        cotangents[owner] = _added(cotangents.get(owner), cotangent)
    return cotangents
