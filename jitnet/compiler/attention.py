"""Recognising a contraction, a softmax and a second contraction, which can run in blocks as one.

The kernel itself stays an ordinary nest of reductions, with the very meaning of its three parts.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jitnet.compiler import build
from jitnet.compiler.contraction import Contraction
from jitnet.compiler.dtypes import FLOAT32, is_half
from jitnet.compiler.ir import Apply, Const, Expr, Fold, Load, Reduce, State, Var, const, walk
from jitnet.compiler.loops import inner_loops
from jitnet.compiler.nodes import Compute, Node, source_of
from jitnet.compiler.program import Kernel
from jitnet.compiler.rewriting import inline, rebuild, rewrite, substitute

PEAK, TOTAL = State(-1, FLOAT32), State(-2, FLOAT32)
"""A row's greatest score, and its sum of `exp(score - peak)`."""

LOWEST = const(-math.inf, FLOAT32)

_POWER = State(-3, FLOAT32)
_FARTHEST = 24  # nodes between the two contractions


@dataclass(frozen=True)
class Attention:
    """`mixing` sums values, weighted by a softmax of `score` along its one depth."""

    mixing: Contraction
    scoring: Contraction
    """Its one column is that depth."""
    score: Expr
    """A formula of `scoring.total`."""
    factor: Expr
    """What turns `exp(score - PEAK)` into a weight: a formula of `PEAK` and `TOTAL`."""

    @property
    def queries(self) -> tuple[Var, ...]:
        """The axes that neither the keys nor the values depend on."""
        return tuple(axis for axis in self.mixing.rows if axis in self.scoring.rows)


def _loops(expr: Expr) -> list[Expr]:
    parts = walk([expr], lambda part: part.args if part.reads else ())
    return [part for part in parts if isinstance(part, Reduce | Fold)]


def _unrounded(expr: Expr) -> Expr:
    while isinstance(expr, Apply) and expr.op == "cast":
        if not (is_half(expr.dtype) or is_half(expr.args[0].dtype)):
            break
        expr = expr.args[0]
    return expr


def _product(total: Expr, axes: Sequence[Var], left: Expr | None = None) -> Contraction | None:
    """`total` as a sum of two factors. The left is the one with loops, or without `left`."""
    match total:
        case Reduce("add", _, Apply("mul", (first, second))) if total.dtype == FLOAT32:
            if left in first.free if left else _loops(second):
                first, second = second, first
            rows = tuple(axis for axis in axes if axis in first.free - second.free)
            columns = tuple(axis for axis in axes if axis in second.free - first.free)
            if (
                rows
                and columns
                and not _loops(second)
                and all(v.extent.is_size for v in total.over)
            ):
                return Contraction(total, first, second, rows, columns)
    return None


def as_attention(total: Expr, axes: Sequence[Var]) -> Attention | None:
    """`total` as attention over `axes`, if it is that."""
    mixing = _product(total, axes)
    if mixing is None or len(mixing.depth) != 1:
        return None
    [key] = mixing.depth
    along_keys = walk([mixing.left], lambda part: part.args if key in part.free else ())
    powers = (x for x in along_keys if isinstance(x, Apply) and x.op == "exp" and key in x.free)
    match [*powers][-1:]:
        case [Apply(args=(Apply("sub", (score, shift)),)) as power] if len(_loops(score)) == 1:
            scoring = _product(_loops(score)[0], (*axes, key), left=key)
            factor = _factor(mixing.left, key, power, score, shift)
            if scoring and factor and scoring.columns == (key,):
                whole = Attention(mixing, scoring, score, factor)
                return whole if whole.queries else None
    return None


def _factor(weight: Expr, key: Var, power: Expr, score: Expr, shift: Expr) -> Expr | None:
    """What `weight` multiplies `power` by, if that follows from the row's peak and total alone."""

    def over_keys(op: str, body: Expr) -> Expr | None:
        found = (x for x in _loops(weight) if isinstance(x, Reduce) and x.op == op)
        return next(
            (
                x
                for x in found
                if [x.body] == substitute([body], {key: x.over[0]}) and _spans(x, key)
            ),
            None,
        )

    peak, total = over_keys("maximum", score), over_keys("add", power)
    if peak is None or total is None:
        return None
    [shift] = rewrite([shift], done={peak: PEAK})
    if shift is PEAK:  # a row of minus infinities then sums to NaN
        whole: Expr = build.apply("add", TOTAL, build.apply("sub", PEAK, PEAK))
    elif shift is _finite(PEAK):
        whole = TOTAL
    else:
        return None
    [weight] = rewrite([weight], done={power: _POWER, total: whole})
    return _scaling(weight) if weight.free <= {_POWER, PEAK, TOTAL} else None


def _spans(total: Reduce, key: Var) -> bool:
    return len(total.over) == 1 and total.over[0].extent is key.extent


def _finite(peak: Expr) -> Expr:
    """`peak`, or zero for a row that sees no key."""
    return build.apply("where", build.apply("eq", peak, LOWEST), const(0, FLOAT32), peak)


def peeled(score: Expr) -> tuple[list[Expr], Expr]:
    """The comparisons of indices outside which `score` is minus infinity, and it within them."""
    match score:
        case Apply("where", (Apply("nonnegative") as seen, inner, other)):
            if other is LOWEST and not seen.reads:
                conditions, rest = peeled(inner)
                return [seen, *conditions], rest
    return [], score


def _scaling(weight: Expr) -> Expr | None:
    """The factor of `_POWER` in `weight`. NaN fills a whole row or none, so it may be replaced."""
    match _unrounded(weight):
        case Apply("mul", (x, y)) if _POWER in (x, y):
            factor: Expr | None = y if x is _POWER else x
            return factor if factor and _POWER not in factor.free else None
        case Apply("div", (x, divisor)) if x is _POWER and _POWER not in divisor.free:
            return build.apply("div", const(1, FLOAT32), divisor)
        case Apply("where", (Apply("ne", (x, y)), Const(value=0), z)) if x is y:
            if _unrounded(x) is _unrounded(z) and (factor := _scaling(z)):
                zero = const(0, FLOAT32)
                return build.apply("where", build.apply("ne", factor, factor), zero, factor)
    return None


def attention_of(kernel: Kernel) -> Attention | None:
    """The attention that `kernel` computes, if all else in it merely follows that."""
    if not kernel.attends or kernel.ordered or any(store.combine for store in kernel.stores):
        return None
    loops = inner_loops(kernel)
    whole = loops[-1].free >= set(kernel.axes) and len(_loops(loops[-1])) == len(loops)
    return as_attention(loops[-1], kernel.axes) if whole else None


def spelled_out(load: Load, readers: Mapping[Node, Collection[Node | None]]) -> Expr | None:
    """`load`, with all that leads to it from the latest sum of products written into it.

    None unless those nodes serve nothing else. `readers` has None for whoever takes a result.
    """
    last = source_of(load)
    between, pending = list[Compute](), {last}
    while pending and len(between) < _FARTHEST:
        pending.remove(node := max(pending, key=lambda node: node.serial))
        if isinstance(node, Compute) and node.scope is last.scope:
            between.append(node)
            if isinstance(node.body, Reduce) and _product(node.body, _variables(node)):
                break
            pending.update(node.sources)
    else:
        return None
    inside: dict[Node, Compute] = {between[-1]: between[-1]}
    for node in reversed(between):
        if not inside.keys().isdisjoint(node.sources):
            inside[node] = node
    if any(reader not in inside for node in inside if node is not last for reader in readers[node]):
        return None

    def opened(old: Expr, args: list[Expr]) -> Expr:
        if not (isinstance(old, Load) and old.source in inside):
            return rebuild(old, args)
        body = inline(inside[source_of(old)], args[:-1], args[-1])
        return rewrite([body], opened, enter=lambda part: part.reads)[0]

    return rewrite([load], opened, enter=lambda part: part.reads)[0]


def _variables(node: Compute) -> list[Var]:
    return [axis for axis in node.axes if isinstance(axis, Var)]
