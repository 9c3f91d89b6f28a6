"""Merges the scatters into one cotangent that have the same domain, as an interpolation's do.

    dx[f(i)] += g(i) * a;  dx[f(i) + 1] += g(i) * b    ->    for n < 2: dx[f(i) + n] += g(i) * w(n)

Their expressions are anti-unified: what they share is computed once, and `n` selects the rest.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from jitnet.compiler.analysis.attention import strip_casts
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Load, Poly, const, loads
from jitnet.compiler.ir.graph import Compute, Node, Scatter, Shape
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.rewriting import rebuild, substitute

_MAX_MERGED = 8  # each update may compute the parts of all of them


def merge_scatters(partials: Sequence[Node], graph: GraphBuilder) -> list[Node]:
    """Nodes with the same sum as `partials`."""
    groups = defaultdict[Hashable, list[Node]](list)
    for partial in partials:
        scatter = _scatter_of(partial)
        groups[_form(scatter) if scatter else partial].append(partial)
    starts = ((x, n) for x in groups.values() for n in range(0, len(x), _MAX_MERGED))
    return [_merged(group[n : n + _MAX_MERGED], graph) for group, n in starts]


def _scatter_of(partial: Node) -> Scatter | None:
    """The rectangular scatter-add onto zeros that `partial` is a copy of."""
    if not (isinstance(partial, Compute) and isinstance(load := strip_casts(partial.body), Load)):
        return None
    match load.source:
        case Scatter(base=Compute(body=Const(value=0)), combine="add") as scatter:
            is_copy = (load.index, load.mask, scatter.shape) == (partial.axes, TRUE, partial.shape)
            is_rectangular = all(build.extent(axis).is_size for axis in scatter.domain)
            return scatter if is_copy and is_rectangular and _is_pointwise(scatter) else None
    return None


def _is_pointwise(scatter: Scatter) -> bool:
    """Whether it has no inner loop, and is no outer product, which may become a grouped GEMM."""
    is_covered = any(load.free >= scatter.value.free for load in loads(scatter.value))
    return is_covered and not any(map(loops_in, _parts(scatter)))


def _form(scatter: Scatter) -> Hashable:
    """Its domain, and which loop each plain index is. A merge must keep those parallel."""
    loops = (scatter.domain.index(i) if i in scatter.domain else None for i in scatter.index)
    return scatter.dtype, *map(build.extent, scatter.domain), *loops


def _parts(scatter: Scatter) -> Shape:
    return scatter.value, scatter.mask, *scatter.index


def _merged(partials: Sequence[Node], graph: GraphBuilder) -> Node:
    scatters = [scatter for scatter in map(_scatter_of, partials) if scatter]
    if len(scatters) < 2:
        return graph.total(partials)
    first, number = scatters[0], index.variable(const(len(scatters)))
    parts = (
        substitute(_parts(x), dict(zip(x.domain, first.domain, strict=True))) for x in scatters
    )

    @functools.cache
    def unified(*exprs: Expr) -> Expr:
        if len({*exprs}) == 1:
            return exprs[0]
        if any(isinstance(x, Poly) for x in exprs):
            terms = [polynomials.terms(x).items() for x in exprs]
            shared = polynomials.from_terms(
                {m: k for m, k in terms[0] if all((m, k) in x for x in terms)}
            )
            return polynomials.add(shared, selected([polynomials.sub(x, shared) for x in exprs]))
        if len({*map(_head, exprs)}) == 1:
            return rebuild(exprs[0], list(map(unified, *(x.args for x in exprs))))
        return selected(exprs)

    def selected(exprs: Sequence[Expr]) -> Expr:
        *earlier, chosen = exprs
        for n, expr in reversed([*enumerate(earlier)]):
            chosen = build.apply("where", build.apply("eq", number, const(n)), expr, chosen)
        return chosen

    value, mask, *position = map(unified, *parts)
    sums = graph.scatter(first.base, (*first.domain, number), (*position,), value, mask, "add")
    return graph.like(partials[0], lambda i: build.load(sums, i))


def _head(expr: Expr) -> object:
    """Equal for expressions that differ only in their arguments."""
    match expr:
        case Apply(op, args, dtype):
            return op, dtype, *(arg.dtype for arg in args)
        case Load(source):
            return source
    return expr
