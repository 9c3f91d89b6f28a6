"""The gradients of a node that is one formula, or one reduction of a formula."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from jitnet.compiler.autodiff.builder import GraphBuilder, freshen, masked, read
from jitnet.compiler.autodiff.prod import other_factors
from jitnet.compiler.autodiff.scalar import Formula, adjoints, scaled
from jitnet.compiler.autodiff.transpose import transposed
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Reduce, loads
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build


def element_gradients(
    node: Compute, gradient: Node, active: Collection[Node], make: GraphBuilder
) -> Iterator[tuple[Node, Node]]:
    """Each active source of `node`, with a share of its gradient."""
    body, domain, seed = node.body, node.axes, read(gradient, node.axes)
    result = read(node, node.axes)
    if isinstance(body, Reduce):
        domain = (*domain, *body.over)
        pieces = _terms(body, node.axes, seed, result, make)
    else:
        pieces = [(body, seed)]
    for root, share in pieces:
        found = adjoints(root, share, lambda load: load.source in active, {body: result})
        for load, value in found:
            yield source_of(load), transposed(load, domain, value, make)


def _terms(
    total: Reduce, axes: tuple[Expr, ...], seed: Expr, result: Expr, make: GraphBuilder
) -> list[tuple[Expr, Expr]]:
    """Parts of a reduction's term, each with its gradient."""
    match total.op, total.body:
        case "add", Apply("mul", (left, right)) if left is not right:
            return [(a, _factor_share(a, b, seed)) for a, b in ((left, right), (right, left))]
        case "add", _:
            share = seed
        case "mul", _:
            share = scaled(seed, Formula(other_factors(axes, total.over, total.body, make)))
        case _:  # terms that tie share equally
            ties = build.all_of([_is_term(total), build.apply("eq", total.body, result)])
            over, [tie] = freshen(total.over, build.cast(ties, seed.dtype))
            count = make.stored(axes, build.reduce("add", over, tie))
            share = masked(ties, make.stored(axes, build.apply("div", seed, count)))
    return [(total.body, share)]


def _is_term(total: Reduce) -> Expr:
    """Where the body is not mere padding, which would tie with terms that are all infinite."""
    match total.body:
        case Apply("where", (inside, _, Const(value=fill))):
            return inside if fill == identity(total.op, total.dtype) else TRUE
    return TRUE


def _factor_share(factor: Expr, other: Expr, seed: Expr) -> Expr:
    """The gradient of one factor in a sum of products."""
    kept = {position for load in loads(factor) for position in load.index}
    if seed.free | other.free <= kept:  # nothing is left to sum over
        return scaled(seed, Formula(other))
    return build.apply("mul", seed, other)  # a test for a zero seed would spoil the contraction
