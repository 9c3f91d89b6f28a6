"""The gradients of scatters and scans, each reduced to those of plain formulas."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias

from jitnet.compiler.autodiff.builder import GraphBuilder, masked, read, summed, widened
from jitnet.compiler.autodiff.prod import other_factors_by_key
from jitnet.compiler.autodiff.scalar import Formula, scaled
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import TRUE, Carry, Expr, const, serials
from jitnet.compiler.ir.graph import GetResult, Node, Scan, Scatter
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import substitute

Differentiate: TypeAlias = Callable[
    [Mapping[Node, Node], Collection[Node], GraphBuilder], dict[Node, Node]
]
"""The whole backward pass: from seeds, and the leaves that are wanted, to their gradients."""


class _Term(NamedTuple):
    """What goes into an element of a scatter: the base's element, or an update."""

    axes: tuple[Expr, ...]
    value: Expr
    position: tuple[Expr, ...]
    mask: Expr
    turn: Expr

    def at(self, table: Node) -> Expr:
        return widened(build.load(table, self.position, self.mask))


def scatter_seeds(node: Scatter, gradient: Node, make: GraphBuilder) -> dict[Node, Node]:
    """Twins of a scatter's base and of its updates, each with its gradient."""
    axes = tuple(map(index.variable, node.shape))
    turn = index.offset(node.domain, index.strides([build.extent(var) for var in node.domain]))
    base = _Term(axes, read(node.base, axes), axes, TRUE, const(-1))
    update = _Term(node.domain, widened(node.value), node.index, node.mask, turn)
    dtype = base.value.dtype

    def merged(op: str, of: Callable[[_Term], Expr]) -> Node:
        start = make.over(axes, of(base))
        return make.scatter(start, update.axes, update.position, of(update), update.mask, op)

    terms = base, update
    if node.combine == "add":
        shares = [term.at(gradient) for term in terms]
    elif node.combine == "mul":
        updates = merged("mul", lambda term: const(1, dtype) if term is base else term.value)
        place = index.offset(node.index, index.strides(node.shape))
        key = build.apply("where", node.mask, place, const(-1))
        others = other_factors_by_key(node.domain, key, update.value, make)
        slopes = base.at(updates), build.apply("mul", update.at(node.base), others)
        shares = [scaled(t.at(gradient), Formula(x)) for t, x in zip(terms, slopes, strict=True)]
    elif node.combine is None:
        last = merged("maximum", lambda term: term.turn)
        shares = [masked(build.apply("eq", t.at(last), t.turn), t.at(gradient)) for t in terms]
    else:
        ties = {term: build.apply("eq", term.value, term.at(node)) for term in terms}
        count = merged("add", lambda term: build.cast(ties[term], dtype))
        shares = [masked(ties[t], build.apply("div", t.at(gradient), t.at(count))) for t in terms]
    return {
        make.over(term.axes, term.value): make.over(term.axes, masked(term.mask, share))
        for term, share in zip(terms, shares, strict=True)
    }


def scan_seeds(
    scan: Scan, gradients: Mapping[int, Node], make: GraphBuilder, differentiate: Differentiate
) -> dict[Node, Node]:
    """Twins of a scan's steps, each with its gradient, which a scan from the far end gathers."""
    previous, steps = _steps(scan, make)
    along = scan.axes[scan.axis]
    flipped = sub(scan.shape[scan.axis], add(along, 1))
    here, following = _moved(scan, flipped), _moved(scan, add(flipped, 1))
    floats = [n for n, state in enumerate(scan.states) if is_float(state.dtype)]
    totals = {n: Carry(next(serials), scan.states[n].dtype) for n in floats}
    terms = {n: [read(gradients[n], here)] if n in gradients else [] for n in floats}
    for n, total in totals.items():
        ones = make.full(scan.shape, 1, total.dtype)
        slopes = differentiate({steps[n]: ones}, [previous[m] for m in floats], make)
        for m in floats:
            if previous[m] in slopes:
                slope = build.load(slopes[previous[m]], following, index.at_least(along, 1))
                share = scaled(total, Formula(build.cast(slope, total.dtype)))
                terms[m].append(build.cast(share, totals[m].dtype))
    zeros = tuple(const(0, total.dtype) for total in totals.values())
    sums = tuple(summed(terms[n] or [zero]) for n, zero in zip(floats, zeros, strict=True))
    back = make.scan(scan.axes, scan.axis, tuple(totals.values()), zeros, sums)
    return {
        steps[n]: make.over(scan.axes, build.load(make.state(back, position), here))
        for position, n in enumerate(floats)
    }


def _steps(scan: Scan, make: GraphBuilder) -> tuple[list[Node], list[Node]]:
    """The states before each step, and those after it as plain formulas of the former."""
    along = scan.axes[scan.axis]
    later = index.at_least(along, 1)
    previous: list[Node] = []
    states: dict[Expr, Expr] = {}
    for n, (state, first) in enumerate(zip(scan.states, scan.initial, strict=True)):
        part = GetResult(scan.shape, state.dtype, scan, n, scope=scan.scope)
        before = build.load(part, _moved(scan, sub(along, 1)), later)
        previous.append(make.over(scan.axes, build.apply("where", later, before, first)))
        states[state] = build.load(previous[-1], scan.axes)
    return previous, [make.over(scan.axes, body) for body in substitute(scan.yields, states)]


def _moved(scan: Scan, step: Expr) -> tuple[Expr, ...]:
    return (*scan.axes[: scan.axis], step, *scan.axes[scan.axis + 1 :])
