"""The VJP of a `Compute` node whose body is loop-free, or is one reduction of such a body.

For example, y[i] = sum(a[i, k] * b[k] for k) gives db[k] = sum(dy[i] * a[i, k] for i).
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from jitnet.compiler.autodiff.builder import GraphBuilder, freshen, masked, read
from jitnet.compiler.autodiff.prod import leave_one_out
from jitnet.compiler.autodiff.scalar import Formula, expr_vjp, scaled
from jitnet.compiler.autodiff.transpose import transpose_load
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Reduce, loads
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build


def compute_vjp(
    node: Compute, dy: Node, active: Collection[Node], graph: GraphBuilder
) -> Iterator[tuple[Node, Node]]:
    """Yield (source, partial cotangent) for each active load of `node`, whose cotangent is `dy`."""
    body, domain, cotangent = node.body, node.axes, read(dy, node.axes)
    result = read(node, node.axes)
    if isinstance(body, Reduce):
        domain = (*domain, *body.over)
        pieces = _reduction_vjp(body, node.axes, cotangent, result, graph)
    else:
        pieces = [(body, cotangent)]
    for root, part in pieces:
        for load, value in expr_vjp(root, part, active, {body: result}):
            yield source_of(load), transpose_load(load, domain, value, graph)


def _reduction_vjp(
    reduction: Reduce, axes: tuple[Expr, ...], cotangent: Expr, result: Expr, graph: GraphBuilder
) -> list[tuple[Expr, Expr]]:
    """Subexpressions of the reduction's body, each with its cotangent."""
    match reduction.op, reduction.body:
        case "add", Apply("mul", (left, right)) if left is not right:
            return [(a, _operand_vjp(a, b, cotangent)) for a, b in ((left, right), (right, left))]
        case "add", _:
            part = cotangent
        case "mul", _:
            others = leave_one_out(axes, reduction.over, reduction.body, graph)
            part = scaled(cotangent, Formula(others))
        case _:  # terms that tie split the cotangent equally
            ties = build.all_of([_is_term(reduction), build.apply("eq", reduction.body, result)])
            over, [tie] = freshen(reduction.over, build.cast(ties, cotangent.dtype))
            count = graph.outline(axes, build.reduce("add", over, tie))
            part = masked(ties, graph.outline(axes, build.apply("div", cotangent, count)))
    return [(reduction.body, part)]


def _is_term(reduction: Reduce) -> Expr:
    """The condition that the body is not padding, which would tie if all terms were infinite."""
    match reduction.body:
        case Apply("where", (inside, _, Const(value=fill))):
            return inside if fill == identity(reduction.op, reduction.dtype) else TRUE
    return TRUE


def _operand_vjp(operand: Expr, other: Expr, cotangent: Expr) -> Expr:
    kept = {position for load in loads(operand) for position in load.index}
    if cotangent.free | other.free <= kept:  # nothing is left to sum over
        return scaled(cotangent, Formula(other))
    return build.apply("mul", cotangent, other)  # mul_no_nan would hide the contraction
