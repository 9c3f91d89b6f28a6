"""The VJPs of `Scatter` and `Scan`, each reduced to the VJPs of `Compute` nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.autodiff.prod import leave_one_out_by_key
from jitnet.compiler.autodiff.scalar import Formula, scaled
from jitnet.compiler.autodiff.types import Differentiate
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import TRUE, Carry, Expr, const, serials
from jitnet.compiler.ir.graph import GetResult, Node, Scan, Scatter
from jitnet.compiler.normalize.builder import GraphBuilder, masked, read, widened
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import substitute


class _Contribution(NamedTuple):
    """One input to the elements of a scatter: the base, or the updates."""

    axes: tuple[Expr, ...]
    value: Expr
    position: tuple[Expr, ...]
    mask: Expr
    order: Expr

    def at(self, node: Node) -> Expr:
        return widened(build.load(node, self.position, self.mask))


def scatter_cotangents(node: Scatter, dy: Node, graph: GraphBuilder) -> dict[Node, Node]:
    """Rewrite a scatter's base and updates as `Compute` nodes, each with its cotangent."""
    axes = tuple(map(index.variable, node.shape))
    order = index.ravel(node.domain)
    base = _Contribution(axes, read(node.base, axes), axes, TRUE, const(-1))
    update = _Contribution(node.domain, widened(node.value), node.index, node.mask, order)
    dtype = base.value.dtype

    def merged(op: str, of: Callable[[_Contribution], Expr]) -> Node:
        start = graph.over(axes, of(base))
        return graph.scatter(start, update.axes, update.position, of(update), update.mask, op)

    terms = base, update
    if node.combine == "add":
        parts = [term.at(dy) for term in terms]
    elif node.combine == "mul":
        updates = merged("mul", lambda term: const(1, dtype) if term is base else term.value)
        offset = index.offset(node.index, index.strides(node.shape))
        key = build.apply("where", node.mask, offset, const(-1))
        others = leave_one_out_by_key(node.domain, key, update.value, graph)
        partials = base.at(updates), build.apply("mul", update.at(node.base), others)
        parts = [scaled(t.at(dy), Formula(x)) for t, x in zip(terms, partials, strict=True)]
    elif node.combine is None:
        last = merged("maximum", lambda term: term.order)
        parts = [masked(build.apply("eq", t.at(last), t.order), t.at(dy)) for t in terms]
    else:
        best: Node = node
        values = {term: term.value for term in terms}
        if loops_in(update.value):  # computed again, a sum might round differently
            values[update] = graph.outline(update.axes, update.value)
            best = merged(node.combine, values.__getitem__)
        ties = {term: build.apply("eq", values[term], term.at(best)) for term in terms}
        count = merged("add", lambda term: build.cast(ties[term], dtype))
        parts = [masked(ties[t], build.apply("div", t.at(dy), t.at(count))) for t in terms]
    return {
        graph.over(term.axes, term.value): graph.over(term.axes, masked(term.mask, part))
        for term, part in zip(terms, parts, strict=True)
    }


def scan_cotangents(
    scan: Scan, cotangents: Mapping[int, Node], graph: GraphBuilder, differentiate: Differentiate
) -> dict[Node, Node]:
    """Rewrite a scan's updates as `Compute` nodes, with cotangents from a scan in reverse."""
    previous, steps = _steps(scan, graph)
    along = scan.axes[scan.axis]
    flipped = sub(scan.shape[scan.axis], add(along, 1))
    here, after = _moved(scan, flipped), _moved(scan, add(flipped, 1))
    floats = [n for n, state in enumerate(scan.states) if is_float(state.dtype)]
    totals = {n: Carry(next(serials), scan.states[n].dtype) for n in floats}
    terms = {n: [read(cotangents[n], here)] if n in cotangents else [] for n in floats}
    for n, total in totals.items():
        ones = graph.full(scan.shape, 1, total.dtype)
        partials = differentiate({steps[n]: ones}, [previous[m] for m in floats], graph)
        for m in floats:
            if previous[m] in partials:
                partial = build.load(partials[previous[m]], after, index.at_least(along, 1))
                part = scaled(total, Formula(build.cast(partial, total.dtype)))
                terms[m].append(build.cast(part, totals[m].dtype))
    zeros = tuple(const(0, total.dtype) for total in totals.values())
    sums = tuple(build.combine("add", terms[n] or [z]) for n, z in zip(floats, zeros, strict=True))
    back = graph.scan(scan.axes, scan.axis, tuple(totals.values()), zeros, sums)
    return {
        steps[n]: graph.over(scan.axes, build.load(graph.state(back, position), here))
        for position, n in enumerate(floats)
    }


def _steps(scan: Scan, graph: GraphBuilder) -> tuple[list[Node], list[Node]]:
    """The states before each step, and the states after it as `Compute` nodes of the former."""
    along = scan.axes[scan.axis]
    later = index.at_least(along, 1)
    previous: list[Node] = []
    states: dict[Expr, Expr] = {}
    for n, (state, first) in enumerate(zip(scan.states, scan.initial, strict=True)):
        part = GetResult(scan.shape, state.dtype, scan, n, scope=scan.scope)
        before = build.load(part, _moved(scan, sub(along, 1)), later)
        previous.append(graph.over(scan.axes, build.apply("where", later, before, first)))
        states[state] = build.load(previous[-1], scan.axes)
    return previous, [graph.over(scan.axes, body) for body in substitute(scan.yields, states)]


def _moved(scan: Scan, step: Expr) -> tuple[Expr, ...]:
    return (*scan.axes[: scan.axis], step, *scan.axes[scan.axis + 1 :])
