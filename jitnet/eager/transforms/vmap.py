"""`vmap`: traces a function for one example, and batches the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jitnet.compiler.batching import Batch, Example, tabulated
from jitnet.compiler.cloning import cloned
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.symbolic import build
from jitnet.eager.guards.observer import observing
from jitnet.eager.jit.dispatch import for_caller
from jitnet.eager.ops.rng import KEY
from jitnet.eager.transforms import trees
from jitnet.eager.transforms.caching import transformed
from jitnet.eager.transforms.stand_ins import standing_in
from jitnet.errors import ArgumentError, AxisError, ShapeError
from jitnet.lang.scalars import from_expr
from jitnet.lang.tracing import current
from jitnet.lang.values import Value, compute, node_of
from jitnet.utils import pytree


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `f` to each example of a batch, and stacks the results.

    `in_axes` says which axis of each positional argument holds the examples, or None if they share
    it. It may be one setting for all, or nest as the arguments do. Tensors given by keyword
    are mapped along their first axis. `out_axes` says the same of the results.
    """
    trees.require_callable(f)
    return transformed(_mapped, f, _as_axes(in_axes, "in_axes"), _as_axes(out_axes, "out_axes"))


def _as_axes(axes: Any, name: str) -> Any:
    def as_axis(axis: Any) -> int | None:
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer | None):
            raise ArgumentError(f"{name} holds integers and None, not {axis!r:.60}")
        return None if axis is None else int(axis)

    return pytree.map_leaves(as_axis, axes)


def _mapped(
    f: Callable[..., Any], in_axes: Any, out_axes: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    graph = GraphBuilder(**current().place())
    leaves, structure = pytree.flatten((args, kwargs))
    axes = _by_leaf(in_axes, args, "in_axes does not fit the positional arguments")
    axes += [0 if trees.is_tensor(x) else None for x in leaves[len(axes) :]]
    stacks = {
        n: _examples_first(x, axis, graph)
        for n, (x, axis) in enumerate(zip(leaves, axes, strict=True))
        if axis is not None and (trees.is_tensor(x) or isinstance(x, trees.NUMBERS))
    }
    batch = _batch_of(list(stacks.values()))
    for n, stack in stacks.items():
        leaves[n] = for_caller(Value(batch.example_of(stack)))
    args, kwargs = pytree.unflatten(structure, leaves)
    with _opened(batch):
        result = f(*args, **kwargs)
    return _stacked(result, out_axes, batch, graph)


def _by_leaf(axes: Any, tree: Any, what: str) -> list[int | None]:
    pairs = trees.matched(axes, tree, what)
    return [axis for axis, part in pairs for _ in pytree.flatten(part)[0]]


def _examples_first(x: Any, axis: int, graph: GraphBuilder) -> Node:
    if not trees.is_tensor(x) or not -x.ndim <= axis < x.ndim:
        came = f"an argument of shape {x.shape}" if trees.is_tensor(x) else f"the number {x}"
        raise AxisError(f"vmap cannot map axis {axis} of {came}; to share it, give in_axes a None")
    return _moved(node_of(x), axis % x.ndim, 0, graph)


def _moved(node: Node, source: int, target: int, graph: GraphBuilder) -> Node:
    """`node` with its axis `source` moved to `target`."""
    if source == target:
        return node
    order = [axis for axis in range(len(node.shape)) if axis != source]
    order.insert(target, source)
    shape, inverse = tuple(node.shape[axis] for axis in order), np.argsort(order)
    return tabulated(graph, shape, lambda i: build.load(node, tuple(i[n] for n in inverse)))


def _batch_of(stacks: list[Node]) -> Batch:
    if not stacks:
        raise ArgumentError("vmap needs a tensor to map, but in_axes gives none an axis")
    guards, sizes = current().guards, [stack.shape[0] for stack in stacks]
    if not all(guards.equal(size, sizes[0]) for size in sizes):
        lengths = list(guards.present.shape(sizes))
        raise ShapeError(f"the mapped axes must have one length, but theirs are {lengths}")
    return Batch(sizes[0])


@contextmanager
def _opened(batch: Batch) -> Iterator[None]:
    """Traces a block for one example, which draws the random numbers that a loop would give it."""
    trace, key = current(), Example((), INT64)
    trace.batches.append(batch)
    try:
        with standing_in([(KEY, Value(key))]):
            yield
            last = node_of(KEY._present())
    finally:
        trace.batches.pop()
    if last is key:
        return
    first, size = KEY._present(), from_expr(batch.size)
    [second] = cloned([last], {key: node_of(first)}, None)
    stride = Value(second) - first
    batch.stacks[key] = node_of(compute((size,), lambda b: first[()] + b * stride[()]))
    is_seeded = second is last
    KEY.assign(for_caller(Value(last) if is_seeded else first + stride * size))


def _stacked(result: Any, out_axes: Any, batch: Batch, graph: GraphBuilder) -> Any:
    """`result` for all examples."""
    where = "out_axes does not fit the result"
    result = trees.map_parts(
        lambda a, y: y if a is None else trees.traced(y), out_axes, result, where
    )
    leaves, structure = pytree.flatten(result)
    nodes = {n: node_of(y) for n, y in enumerate(leaves) if trees.is_tensor(y)}
    with observing(False):
        stacks = batch.stacked(list(nodes.values()), graph)
    axes = _by_leaf(out_axes, result, where)
    for (n, node), stack in zip(nodes.items(), stacks, strict=True):
        axis, rank = axes[n], len(node.shape) + 1
        if axis is None and stack is not None:
            raise ArgumentError("out_axes is None for a result that differs between examples")
        if axis is not None:
            if not -rank <= axis < rank:
                raise AxisError(f"out_axes is {axis} for a result that has {rank} axes in all")
            stack = stack or batch.broadcast(node, graph)
            leaves[n] = for_caller(Value(_moved(stack, 0, axis % rank, graph)))
    return pytree.unflatten(structure, leaves)
