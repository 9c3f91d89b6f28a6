"""The pytrees that transforms take and give: converting their leaves, and matching two of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.batching import tabulated
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.symbolic import build
from jitnet.eager.base import Composite, TensorBase
from jitnet.eager.jit.dispatch import builtin, for_caller, map_tensors
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.lang.host_arrays import array_of
from jitnet.lang.scalars import Scalar
from jitnet.lang.tracing import current
from jitnet.lang.values import Value, as_value, node_of
from jitnet.utils import pytree

NUMBERS = (int, float, complex, np.generic, Scalar)


def require_callable(f: Any) -> None:
    """Raise unless `f` can be called."""
    if not callable(f):
        raise ArgumentError(f"expected a function, but got a {type(f).__name__}")


def is_tensor(x: Any) -> bool:
    """Whether the leaf `x` is a tensor or a traced value."""
    return isinstance(x, TensorBase | Value)


def with_arrays(tree: Any, exact: bool = False) -> Any:
    """`tree` with its numbers as arrays, which are operands. Floats stay float64 if `exact`."""

    def converted(x: Any) -> Any:
        if isinstance(x, Scalar):
            return as_value(x)
        return (np.array(x) if exact else array_of(x)) if isinstance(x, NUMBERS) else x

    return pytree.map_leaves(converted, tree)


def with_tensors(tree: Any) -> Any:
    """`tree` with its numbers and arrays as traced tensors."""
    return map_tensors(for_caller, with_arrays(tree))


def traced(tree: Any) -> Any:
    """`tree` with its numbers, arrays and tensors as traced tensors, which Variables are not."""
    return map_tensors(lambda x: for_caller(as_value(x)), with_arrays(tree))


def differentiable(output: Any) -> Any:
    """`traced(output)`, which must hold nothing else but None."""
    for y in pytree.flatten(output := traced(output))[0]:
        if not (is_tensor(y) or y is None):
            raise DTypeError(
                f"a differentiated function must give tensors, not a {type(y).__name__}; "
                "return other data with has_aux"
            )
    return output


def from_nodes(structure: pytree.TreeDef, nodes: Sequence[Node]) -> Any:
    """The pytree of `structure` whose leaves are the tensors of `nodes`."""
    return pytree.unflatten(structure, (for_caller(Value(node)) for node in nodes))


def nodes_of(tree: Any) -> list[Node]:
    """The node of each tensor in `tree`."""
    return [node_of(x) for x in pytree.flatten(tree)[0] if is_tensor(x)]


def refilled(tree: Any, tensors: Sequence[Any]) -> Any:
    """`tree` with `tensors` in place of its own."""
    pending = iter(tensors)
    return pytree.map_leaves(lambda x: next(pending) if is_tensor(x) else x, tree)


def map_items(function: Callable[[Any], Any], tree: Any) -> Any:
    """Like `pytree.map_leaves`, but a composite such as a complex tensor is one item."""
    return map_parts(lambda _, item: function(item), tree, tree, "")


def map_parts(function: Callable[[Any, Any], Any], prefix: Any, tree: Any, what: str) -> Any:
    """`tree` with `function(item, part)` for each part in whose place `prefix` has an item."""
    if not isinstance(prefix, tuple | list | dict):
        return function(prefix, tree)
    if isinstance(prefix, dict) and isinstance(tree, dict) and prefix.keys() == tree.keys():
        return {key: map_parts(function, prefix[key], part, what) for key, part in tree.items()}
    if isinstance(prefix, dict) or not isinstance(tree, tuple | list) or len(prefix) != len(tree):
        raise _mismatch(prefix, tree, what)
    parts = [map_parts(function, *pair, what) for pair in zip(prefix, tree, strict=True)]
    return pytree.unflatten((type(tree), None, (None,) * len(parts)), parts)


def matched(prefix: Any, tree: Any, what: str) -> list[tuple[Any, Any]]:
    """Each item of `prefix` with the part of `tree` in its place, in the order of `tree`."""
    pairs: list[tuple[Any, Any]] = []
    map_parts(lambda *pair: pairs.append(pair), prefix, tree, what)
    return pairs


def _mismatch(given: Any, wanted: Any, what: str) -> ArgumentError:
    def described(x: Any) -> str:
        if isinstance(x, dict):
            return f"a dict with the keys {list(x)}"
        if isinstance(x, tuple | list):
            return f"a {type(x).__name__} of {len(x)}"
        return f"a tensor of {x.dtype}" if hasattr(x, "dtype") else f"a {type(x).__name__}"

    return ArgumentError(f"{what}: {described(given)} is given for {described(wanted)}")


def aligned(given: Any, tree: Any, what: str) -> list[Any]:
    """The leaf of `given` for each tensor of `tree`, whose shape it has; None stands for zeros."""
    found: list[Any] = []
    where = f"the {what}s do not have the structure of their tensors"
    for own, part in matched(with_arrays(given, exact=True), tree, where):
        wanted = [x for x in pytree.flatten(part)[0] if is_tensor(x)]
        is_complex = isinstance(own, np.ndarray) and own.dtype.kind == "c"
        leaves = [own.real, own.imag] if is_complex else pytree.flatten(own)[0]
        if own is None:
            leaves = [None] * len(wanted)
        elif isinstance(part, tuple | list | dict) or len(leaves) != len(wanted):
            raise _mismatch(own, part, where)
        elif not hasattr(own, "shape") or tuple(own.shape) != tuple(part.shape):
            shape = getattr(own, "shape", None)
            raise ShapeError(f"a {what} has the shape {shape}, and its tensor {part.shape}")
        elif isinstance(own, Composite) or isinstance(part, Composite):
            problem = f"a {what} must have the sparse pattern of its tensor: use .with_values"
            indices = [x.indices for x in (own, part) if isinstance(x, Composite)]
            if len(indices) < 2 or indices[0].shape != indices[1].shape:
                raise ShapeError(problem)
            leaves = [_if_rows_agree(*indices, *leaves, problem)]
        found += leaves
    return found


@builtin
def _if_rows_agree(first: Value, second: Value, values: Value, problem: str) -> Value:
    def element(row: Scalar, *others: Scalar) -> Scalar:
        agree = jl.all(first[row, k] == second[row, k] for k in range(first.shape[1]))
        return Scalar(build.asserted(agree._expr, values[row, *others]._stored(), problem))

    return jl.compute(values.shape, element)


def in_form_of(x: Any, node: Node) -> Node:
    """The elements of `x` with the type of `node`, and with its spelling of their equal shape."""
    source, graph = node_of(x), GraphBuilder(**current().place())
    return tabulated(graph, node.shape, lambda i: build.load(source, i), node.dtype)
