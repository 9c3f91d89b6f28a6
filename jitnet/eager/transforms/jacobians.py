"""`jacobian`, `jacfwd` and `hessian`: a VJP or a JVP, batched over the standard basis.

The function is traced once, outside the batch, so all rows or columns share its random numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitnet.compiler.batching import Batch, tabulated
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Node, Shape
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import product
from jitnet.eager.autograd import marks
from jitnet.eager.guards.observer import observing
from jitnet.eager.transforms import trees
from jitnet.eager.transforms.caching import transformed
from jitnet.eager.transforms.derivatives import Derivative, pulled
from jitnet.errors import DTypeError
from jitnet.lang.tracing import current
from jitnet.utils import pytree

_Argnums = int | Sequence[int]
_Blocks = list[Sequence[Node]]
"""For each tensor of the output, its Jacobian by each tensor of the arguments."""


def jacobian(
    f: Callable[..., Any], argnums: _Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `f` by the arguments `argnums`, by reverse mode.

    It has the shape `(*output.shape, *argument.shape)`. For pytrees, each tensor of the output is
    replaced by a pytree like the argument. With `has_aux`, the result is `(jacobian, aux)`.
    """
    return _by(_rows, f, argnums, has_aux)


def jacfwd(
    f: Callable[..., Any], argnums: _Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jacobian` by forward mode, which is cheaper if the arguments are smaller than the output."""
    return _by(_columns, f, argnums, has_aux)


def hessian(
    f: Callable[..., Any], argnums: _Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the second derivatives of `f`: `jacfwd` of its `jacobian`."""
    return jacfwd(jacobian(f, argnums, has_aux), argnums, has_aux)


def _by(
    blocks: Callable[[Derivative], _Blocks], f: Any, argnums: _Argnums, has_aux: bool
) -> Callable[..., Any]:
    trees.require_callable(f)
    marks.positions_of(argnums)

    def convert(args: Sequence[Any]) -> Sequence[Any]:
        positions = marks.positions_of(argnums, len(args))
        return marks.with_arguments(
            args, positions, trees.with_arrays([args[n] for n in positions])
        )

    return transformed(_jacobian, f, blocks, argnums, bool(has_aux), convert=convert)


def _jacobian(
    f: Callable[..., Any],
    blocks: Callable[[Derivative], _Blocks],
    argnums: _Argnums,
    has_aux: bool,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    positions = marks.positions_of(argnums, len(args))
    chosen = tuple(args[n] for n in positions)
    derivative = Derivative(
        lambda *own: f(*marks.with_arguments(args, positions, own), **kwargs), chosen, has_aux
    )
    if others := [y.dtype for y in derivative.outputs if not is_float(y.dtype)]:
        raise DTypeError(f"only floats have a Jacobian, but the function gives {others[0]}")
    if _has_composite(chosen) and _has_composite(derivative.output):
        raise DTypeError(
            "a Jacobian needs real arguments or a real output: take .real and .imag of one of them"
        )
    rows = iter(blocks(derivative))

    def by_arguments(y: Any) -> Any:
        parts, structure = pytree.flatten(y)
        columns = zip(*(map(marks.as_result, next(rows)) for _ in parts), strict=True)
        tree = pytree.unflatten(
            derivative.structure, (pytree.unflatten(structure, x) for x in columns)
        )
        return tree[0] if isinstance(argnums, int) else tree

    found = trees.map_items(lambda y: None if y is None else by_arguments(y), derivative.output)
    return (found, derivative.aux) if has_aux else found


def _has_composite(tree: Any) -> bool:
    return any(isinstance(x, pytree.CustomNode) for x, _ in trees.matched(tree, tree, ""))


def _rows(derivative: Derivative) -> _Blocks:
    def row(y: Node) -> list[Node]:
        return _over_basis(y, lambda dy: pulled([(y, dy)], derivative.inputs), is_first=True)

    return [*map(row, derivative.outputs)]


def _columns(derivative: Derivative) -> _Blocks:
    def column(x: Node) -> list[Node]:
        return _over_basis(x, lambda dx: derivative.push({x: dx})[1], is_first=False)

    columns = [*map(column, derivative.inputs)]
    return [[own[n] for own in columns] for n in range(len(derivative.outputs))]


def _over_basis(like: Node, linear: Callable[[Node], list[Node]], is_first: bool) -> list[Node]:
    """`linear` of each one-hot tensor `like` that one, whose axes come first or else last."""
    graph, batch = GraphBuilder(**current().place()), Batch(product(like.shape))

    def flat(position: Shape) -> Expr:
        return index.offset(position, index.strides(like.shape))

    def block(node: Node, stack: Node | None) -> Node:
        stack, rank = stack or batch.broadcast(node, graph), len(node.shape)
        if is_first:
            shape, cut = (*like.shape, *node.shape), len(like.shape)
            return tabulated(graph, shape, lambda i: build.load(stack, (flat(i[:cut]), *i[cut:])))
        shape = (*node.shape, *like.shape)
        return tabulated(graph, shape, lambda i: build.load(stack, (flat(i[rank:]), *i[:rank])))

    shape = (batch.size, *like.shape)
    basis = tabulated(graph, shape, lambda i: build.equal(i[0], flat(i[1:])), like.dtype)
    results = linear(batch.example_of(basis))
    with observing(False):
        return [*map(block, results, batch.stacked(results, graph))]
