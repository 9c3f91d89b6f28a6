"""Leave-one-out products, which are the partial derivatives of a product.

Each is an exclusive prefix product times an exclusive suffix product. Nothing is divided and no
factor is tested for zero, so their own derivatives are exact too, with any number of zeros.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.autodiff.builder import GraphBuilder
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import TRUE, ZERO, Carry, Expr, const, serials
from jitnet.compiler.ir.graph import Node, Sort
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, product, sub
from jitnet.compiler.symbolic.rewriting import substitute


def other_factors(
    axes: Sequence[Expr], over: Sequence[Expr], factor: Expr, make: GraphBuilder
) -> Expr:
    """At each point of `axes` and `over`, the product of `factor` over the rest of `over`."""
    others = _leave_one_out(_flattened(axes, over, factor, make), None, make)
    return build.load(others, (*axes, _flat_position(over)))


def other_factors_by_key(over: Sequence[Expr], key: Expr, factor: Expr, make: GraphBuilder) -> Expr:
    """At each point of `over`, the product of `factor` over the other points with the same key."""
    keys, factors = _flattened((), over, key, make), _flattened((), over, factor, make)
    order = Sort(keys.shape, INT64, keys, origin=make.origin, scope=make.scope)

    def source(place: Expr) -> tuple[Expr]:
        # The clamp changes nothing, but shows the compiler that the position is in range.
        position = build.apply("minimum", build.load(order, (place,)), sub(keys.shape[0], 1))
        return (build.apply("maximum", position, ZERO),)

    def in_order(node: Node) -> Node:
        return make.like(node, lambda i: build.load(node, source(i[0])))

    others = _leave_one_out(in_order(factors), in_order(keys), make)
    place = index.variable(keys.shape[0])
    update = (place,), source(place), build.load(others, (place,)), TRUE, "add"
    return build.load(make.scatter(make.zeros_like(others), *update), (_flat_position(over),))


def _flat_position(over: Sequence[Expr]) -> Expr:
    return index.offset(over, index.strides([build.extent(var) for var in over]))


def _flattened(axes: Sequence[Expr], over: Sequence[Expr], body: Expr, make: GraphBuilder) -> Node:
    """`body` as a node with `axes`, and one more axis for all of `over`."""
    lengths = [build.extent(var) for var in over]
    rows = [index.variable(build.extent(axis)) for axis in axes]
    flat = index.variable(product(lengths))
    places = dict(zip((*axes, *over), (*rows, *index.unravel(flat, lengths)), strict=True))
    return make.over((*rows, flat), substitute([body], places)[0])


def _leave_one_out(factors: Node, keys: Node | None, make: GraphBuilder) -> Node:
    """The product of the other `factors` along the last axis, within each run of equal `keys`."""
    before, after = (_exclusive_products(factors, keys, back, make) for back in (False, True))

    def element(i: tuple[Expr, ...]) -> Expr:
        mirrored = (*i[:-1], sub(factors.shape[-1], add(i[-1], 1)))
        return build.apply("mul", build.load(before, i), build.load(after, mirrored))

    return make.like(factors, element)


def _exclusive_products(
    factors: Node, keys: Node | None, backwards: bool, make: GraphBuilder
) -> Node:
    """For each step along the last axis, the product of the factors at its run's earlier steps."""
    axes = tuple(map(index.variable, factors.shape))
    step = axes[-1]
    continues = index.at_least(step, 1)

    def at(node: Node, step: Expr, mask: Expr = TRUE) -> Expr:
        place = sub(factors.shape[-1], add(step, 1)) if backwards else step
        return build.load(node, (*axes[:-1], place), mask)

    last = at(factors, sub(step, 1), continues)
    if keys is not None:
        same = build.apply("eq", at(keys, step), at(keys, sub(step, 1), continues))
        continues = build.all_of([continues, same])
    state, one = Carry(next(serials), factors.dtype), const(1, factors.dtype)
    following = build.apply("where", continues, build.apply("mul", state, last), one)
    return make.state(make.scan(axes, len(axes) - 1, (state,), (one,), (following,)), 0)
