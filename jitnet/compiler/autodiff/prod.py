"""Leave-one-out products, which are the partial derivatives of a product.

Each is an exclusive prefix product times an exclusive suffix product. Nothing is divided and no
factor is tested for zero, so their own derivatives are exact too, with any number of zeros.
"""

from __future__ import annotations

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import TRUE, ZERO, Carry, Expr, const, serials
from jitnet.compiler.ir.graph import Node, Shape, Sort
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, product, sub
from jitnet.compiler.symbolic.rewriting import substitute


def leave_one_out(axes: Shape, over: Shape, factor: Expr, graph: GraphBuilder) -> Expr:
    """At each index of `axes` and `over`, the product of `factor` over the rest of `over`."""
    others = _other_factors(_flattened(axes, over, factor, graph), None, graph)
    return build.load(others, (*axes, index.ravel(over)))


def leave_one_out_by_key(over: Shape, key: Expr, factor: Expr, graph: GraphBuilder) -> Expr:
    """At each index of `over`, the product of `factor` over the other indices with the same key."""
    keys, factors = _flattened((), over, key, graph), _flattened((), over, factor, graph)
    order = Sort(keys.shape, INT64, keys, origin=graph.origin, scope=graph.scope)

    def source(slot: Expr) -> tuple[Expr]:
        # The clamp changes nothing, but shows the compiler that the position is in range.
        position = build.apply("minimum", build.load(order, (slot,)), sub(keys.shape[0], 1))
        return (build.apply("maximum", position, ZERO),)

    def in_order(node: Node) -> Node:
        return graph.like(node, lambda i: build.load(node, source(i[0])))

    others = _other_factors(in_order(factors), in_order(keys), graph)
    slot = index.variable(keys.shape[0])
    update = (slot,), source(slot), build.load(others, (slot,)), TRUE, "add"
    return build.load(graph.scatter(graph.zeros_like(others), *update), (index.ravel(over),))


def _flattened(axes: Shape, over: Shape, body: Expr, graph: GraphBuilder) -> Node:
    """`body` as a node with `axes`, and one more axis for all of `over`."""
    lengths = [build.extent(var) for var in over]
    rows = [index.variable(build.extent(axis)) for axis in axes]
    flat = index.variable(product(lengths))
    values = dict(zip((*axes, *over), (*rows, *index.unravel(flat, lengths)), strict=True))
    return graph.over((*rows, flat), substitute([body], values)[0])


def _other_factors(factors: Node, keys: Node | None, graph: GraphBuilder) -> Node:
    """The product of the other `factors` along the last axis, within each run of equal `keys`."""
    before, after = (_exclusive_products(factors, keys, back, graph) for back in (False, True))

    def element(i: tuple[Expr, ...]) -> Expr:
        mirrored = (*i[:-1], sub(factors.shape[-1], add(i[-1], 1)))
        return build.apply("mul", build.load(before, i), build.load(after, mirrored))

    return graph.like(factors, element)


def _exclusive_products(
    factors: Node, keys: Node | None, reverse: bool, graph: GraphBuilder
) -> Node:
    """The exclusive prefix (or suffix) product along the last axis, restarting at each new key."""
    axes = tuple(map(index.variable, factors.shape))
    step = axes[-1]
    continues = index.at_least(step, 1)

    def at(node: Node, step: Expr, mask: Expr = TRUE) -> Expr:
        slot = sub(factors.shape[-1], add(step, 1)) if reverse else step
        return build.load(node, (*axes[:-1], slot), mask)

    last = at(factors, sub(step, 1), continues)
    if keys is not None:
        same = build.apply("eq", at(keys, step), at(keys, sub(step, 1), continues))
        continues = build.all_of([continues, same])
    state, one = Carry(next(serials), factors.dtype), const(1, factors.dtype)
    update = build.apply("where", continues, build.apply("mul", state, last), one)
    return graph.state(graph.scan(axes, len(axes) - 1, (state,), (one,), (update,)), 0)
