"""The VJP of a `Compute` node that `normalize.stages` has left whole.

For example, y[i] = sum(a[i, k] * b[k] for k) gives db[k] = sum(dy[i] * a[i, k] for i).
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.analysis.segments import segments
from jitnet.compiler.autodiff.prod import leave_one_out
from jitnet.compiler.autodiff.scalar import Formula, expr_vjp, scaled
from jitnet.compiler.autodiff.transpose import transpose_load
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Load, Reduce, Var, walk
from jitnet.compiler.ir.graph import Compute, Node, Scatter, Shape, source_of
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.normalize.builder import GraphBuilder, freshen, masked, read, widened
from jitnet.compiler.normalize.folds import serialized
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline


def compute_vjp(
    node: Compute, dy: Node, active: Collection[Node], graph: GraphBuilder
) -> Iterator[tuple[Node, Node]]:
    """Yield (source, partial cotangent) for each active load of `node`, whose cotangent is `dy`."""
    parts = segments(node)
    nests = [part.nest(node) for part in parts] if len(parts) > 1 else []
    for axes, position, value in nests or [([*node.axes], [*node.axes], node.body)]:
        primals = {value: read(node, position)}
        yield from _nest_vjp(value, axes, read(dy, position), primals, active, graph)


def ragged_scatter_vjp(
    node: Scatter, dy: Node, active: Collection[Node], graph: GraphBuilder
) -> Iterator[tuple[Node, Node]]:
    """The VJP of a scatter-add over a ragged domain, which only an earlier VJP makes."""
    assert node.combine == "add"
    yield node.base, dy
    cotangent = widened(build.load(dy, node.index, node.mask))
    yield from _nest_vjp(node.value, node.domain, cotangent, {}, active, graph)


def _nest_vjp(
    root: Expr,
    domain: Sequence[Expr],
    cotangent: Expr,
    primals: Mapping[Expr, Expr],
    active: Collection[Node],
    graph: GraphBuilder,
) -> Iterator[tuple[Node, Node]]:
    """The VJP of `root` at each point of `domain`. Each inner loop extends the domain."""
    for leaf, part in expr_vjp(root, cotangent, active, primals):
        if isinstance(leaf, Load):
            yield source_of(leaf), transpose_load(leaf, domain, part, graph)
            continue
        assert isinstance(leaf, Reduce)
        result, axes = primals.get(leaf), tuple(domain)
        if result is None:  # it is nested in a ragged loop, and so has no node
            axes, part = _summed_for(leaf, axes, part)
            over, [body] = freshen(leaf.over, leaf.body)
            result, leaf = leaf, Reduce(leaf.op, tuple(x for x in over if isinstance(x, Var)), body)
        for term, own in _reduction_vjp(leaf, axes, part, result, graph):
            nest: tuple[Expr, ...] = (*axes, *leaf.over)
            if isinstance(term, Apply) and not all(build.extent(var).is_size for var in nest):
                nest, own = _summed_for(term, nest, own)
            yield from _nest_vjp(term, nest, own, {}, active, graph)


def _summed_for(value: Expr, domain: Shape, cotangent: Expr) -> tuple[Shape, Expr]:
    """The loops of `domain` that `value` varies with, and its cotangent summed over the others."""
    ignored, [term] = freshen([var for var in domain if not var.free <= value.free], cotangent)
    kept = tuple(var for var in domain if var.free <= value.free)
    return kept, build.reduce("add", ignored, term)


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
        case _:
            part = _winners_share(reduction, axes, cotangent, result, graph)
    return [(reduction.body, part)]


def _winners_share(
    reduction: Reduce, axes: tuple[Expr, ...], cotangent: Expr, result: Expr, graph: GraphBuilder
) -> Expr:
    """The cotangent of each term of a maximum or a minimum. Terms that tie split it equally."""
    is_rectangular = all(build.extent(axis).is_size for axis in axes)
    stage = functools.partial(graph.outline, axes) if is_rectangular else lambda x: x

    def over_terms(op: str, term: Expr) -> Expr:
        over, [term] = freshen(reduction.over, term)
        return stage(build.apply("stop_gradient", build.reduce(op, over, term)))

    # A term that is recomputed must have the same bits each time, or none might equal the result.
    if (term := serialized(reduction.body)) is not reduction.body:
        result = over_terms(reduction.op, term)
    ties = build.all_of([_is_term(reduction), build.apply("eq", term, result)])
    count = over_terms("add", build.cast(ties, cotangent.dtype))
    return masked(ties, stage(build.apply("div", cotangent, count)))


def _is_term(reduction: Reduce) -> Expr:
    """The condition that a term is not masked out, which would tie if all terms were infinite."""
    match body := reduction.body:
        case Load(Compute(body=Apply("where")) as node, position, mask) if mask is TRUE:
            body = inline(node, position)
    match body:
        case Apply("where", (inside, _, Const(value=fill))):
            is_mask = fill == identity(reduction.op, reduction.dtype) and not loops_in(inside)
            return inside if is_mask else TRUE
    return TRUE


def _operand_vjp(operand: Expr, other: Expr, cotangent: Expr) -> Expr:
    parts = walk([operand], lambda part: () if isinstance(part, Load) else part.args)
    kept = {position for part in parts if isinstance(part, Load) for position in part.index}
    if cotangent.free | other.free <= kept:  # nothing is left to sum over
        return scaled(cotangent, Formula(other))
    return build.apply("mul", cotangent, other)  # mul_no_nan would hide the contraction
