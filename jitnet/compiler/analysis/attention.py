"""Recognising a contraction, a softmax and a second contraction, which can run in blocks as one.

The kernel itself stays an ordinary nest of reductions, with the very meaning of its three parts.
Each gradient of attention is such a *chain* too, with a plain formula in place of the softmax.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from jitnet.compiler.analysis.contraction import Contraction, match_contraction
from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.ir.dtypes import FLOAT32, is_half
from jitnet.compiler.ir.expr import Apply, Carry, Const, Expr, Fold, Load, Reduce, Var, const, walk
from jitnet.compiler.ir.graph import Compute, Node, ancestors, source_of
from jitnet.compiler.ir.kernel import Kernel, Pattern, Shrunk
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline, rebuild, rewrite, substitute

Consumers: TypeAlias = Mapping[Node, Collection[Node | None]]
"""Every node of a graph in order, with the nodes that read it. None stands for the caller."""

ROW_MAX, ROW_SUM = Carry(-1, FLOAT32), Carry(-2, FLOAT32)
"""A row's greatest score, and its sum of `exp(score - peak)`."""

EXP_SCORE = Carry(-3, FLOAT32)
"""One term of that sum."""

LOWEST = const(-math.inf, FLOAT32)

_FARTHEST = 24  # nodes between the two contractions


@dataclass(frozen=True, eq=False, repr=False)
class Statistic(Compute):
    """One float32 for each row of a softmax. It is never rounded, and it lies row-major."""


def has_free_layout(node: object) -> bool:
    """Whether `node` is an ordinary computed value, whose type and strides a pass may change."""
    return isinstance(node, Compute | Shrunk) and not isinstance(node, Statistic)


@dataclass(frozen=True)
class BackToBackGemm(Pattern):
    """`mixing` sums values along its one depth, the keys, weighted by a formula of `dots`."""

    pv: Contraction
    inner: tuple[Contraction, ...]
    """Only their left factors depend on the rows of `mixing`, and only their right on the keys."""

    @property
    def qk(self) -> Contraction:
        """The first of the dots."""
        return self.inner[0]

    @property
    def queries(self) -> tuple[Var, ...]:
        """The axes that neither the keys nor the values depend on."""
        return self.pv.m


@dataclass(frozen=True)
class Attention(BackToBackGemm):
    """The weights are a softmax of `score`. The one column of `scoring` is the keys."""

    score: Expr
    """A formula of `scoring.total`."""
    normalizer: Expr
    """What turns `exp(score - PEAK)` into a weight: a formula of `ROW_MAX` and `ROW_SUM`."""
    statistics: Mapping[Expr, Expr]
    """The two reductions along the keys, as formulas of the same."""

    @property
    def queries(self) -> tuple[Var, ...]:
        """Heads may share their values and not their keys."""
        return tuple(axis for axis in self.pv.m if axis in self.qk.m)


def loops_in(expr: Expr) -> list[Expr]:
    """The reductions and folds of `expr`, each after those inside it."""
    parts = walk([expr], lambda part: part.args if part.reads else ())
    return [part for part in parts if isinstance(part, Reduce | Fold)]


def strip_casts(expr: Expr) -> Expr:
    """`expr` without the casts to and from halves around it."""
    while isinstance(expr, Apply) and expr.op == "cast":
        if not (is_half(expr.dtype) or is_half(expr.args[0].dtype)):
            break
        expr = expr.args[0]
    return expr


def as_plain_gemm(total: Expr, axes: Sequence[Var], left: Expr | None = None) -> Contraction | None:
    """`total` as a sum of two factors. The left is the one with loops, or without `left`."""
    match total:
        case Reduce("add", _, Apply("mul", (first, second))) if total.dtype == FLOAT32:
            if left in first.free if left else loops_in(second):
                first, second = second, first
            rows = tuple(axis for axis in axes if axis in first.free - second.free)
            columns = tuple(axis for axis in axes if axis in second.free - first.free)
            if (
                rows
                and columns
                and not loops_in(second)
                and all(v.extent.is_size for v in total.over)
            ):
                return Contraction(total, first, second, rows, columns)
    return None


def is_gemm(node: Node) -> bool:
    """Whether `node` is a sum of two factors that each have axes of their own."""
    return isinstance(node, Compute) and as_plain_gemm(node.body, variables_of(node)) is not None


def as_back_to_back(total: Expr, axes: Sequence[Var]) -> BackToBackGemm | None:
    """`total` as a chain over `axes`, if its weights have no loops but one or two products."""
    mixing = as_plain_gemm(total, axes)
    if mixing is None or len(mixing.k) != 1:
        return None
    [key], loops = mixing.k, loops_in(mixing.a)
    found = (as_plain_gemm(loop, (*axes, key), left=key) for loop in loops)
    dots = tuple(
        dot
        for dot in found
        if dot and key in dot.n and dot.b.free.isdisjoint(mixing.m)
        if not loops_in(dot.a)
    )
    return BackToBackGemm(mixing, dots) if len(dots) == len(loops) in (1, 2) else None


def as_attention(total: Expr, axes: Sequence[Var]) -> Attention | None:
    """`total` as attention over `axes`, if it is that."""
    mixing = as_plain_gemm(total, axes)
    if mixing is None or len(mixing.k) != 1:
        return None
    [key] = mixing.k
    along_keys = walk([mixing.a], lambda part: part.args if key in part.free else ())
    powers = (x for x in along_keys if isinstance(x, Apply) and x.op == "exp" and key in x.free)
    match [*powers][-1:]:
        case [Apply(args=(Apply("sub", (score, shift)),)) as power] if len(loops_in(score)) == 1:
            scoring = as_plain_gemm(loops_in(score)[0], (*axes, key), left=key)
            statistics = _statistics(mixing.a, key, power, score, shift)
            factor = statistics and _factor(mixing.a, power, statistics)
            if scoring and statistics and factor and scoring.n == (key,):
                whole = Attention(mixing, (scoring,), score, factor, statistics)
                return whole if whole.queries else None
    return None


def _statistics(
    weight: Expr, key: Var, power: Expr, score: Expr, shift: Expr
) -> dict[Expr, Expr] | None:
    """The peak of `score` and the total of `power` in `weight`, if that peak is the `shift`."""

    def over_keys(op: str, body: Expr) -> Expr | None:
        found = (x for x in loops_in(weight) if isinstance(x, Reduce) and x.op == op)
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
    [shift] = rewrite([shift], done={peak: ROW_MAX})
    if shift is ROW_MAX:  # a row of minus infinities then sums to NaN
        return {
            peak: ROW_MAX,
            total: build.apply("add", ROW_SUM, build.apply("sub", ROW_MAX, ROW_MAX)),
        }
    return {peak: ROW_MAX, total: ROW_SUM} if shift is _finite(ROW_MAX) else None


def _factor(weight: Expr, power: Expr, statistics: Mapping[Expr, Expr]) -> Expr | None:
    """What `weight` multiplies `power` by, if that follows from the row's total alone."""
    totals = {loop: meaning for loop, meaning in statistics.items() if meaning is not ROW_MAX}
    [weight] = rewrite([weight], done={power: EXP_SCORE, **totals})
    return _scaling(weight) if weight.free <= {EXP_SCORE, ROW_MAX, ROW_SUM} else None


def _spans(total: Reduce, key: Var) -> bool:
    return len(total.over) == 1 and total.over[0].extent is key.extent


def _finite(peak: Expr) -> Expr:
    """`peak`, or zero for a row that sees no key."""
    return build.apply("where", build.apply("eq", peak, LOWEST), const(0, FLOAT32), peak)


def strip_masks(score: Expr, hidden: Expr = LOWEST) -> tuple[list[Expr], Expr]:
    """The comparisons of indices outside which `score` is `hidden`, and it within them."""
    match score:
        case Apply("where", (Apply("nonnegative") as seen, inner, other)):
            if other is hidden and not seen.reads:
                conditions, rest = strip_masks(inner, hidden)
                return [seen, *conditions], rest
    return [], score


def split_scale(score: Expr, dot: Expr) -> tuple[Expr, float | None]:
    """`score` without its positive factor and that factor, if it does nothing else but mask."""
    match score:
        case Apply("where", (seen, inner, other)) if other is LOWEST:
            rest, factor = split_scale(inner, dot)
            return build.apply("where", seen, rest, other), factor
        case Apply("mul" | "div" as op, (x, Const(value=k))) if x is dot and 0 < k < math.inf:
            return dot, k if op == "mul" else 1 / k
    return score, 1.0 if score is dot else None


def _scaling(weight: Expr) -> Expr | None:
    """The factor of `EXP_SCORE` in `weight`. NaN fills a whole row or none of it."""
    match strip_casts(weight):
        case Apply("mul", (x, y)) if EXP_SCORE in (x, y):
            factor: Expr | None = y if x is EXP_SCORE else x
            return factor if factor and EXP_SCORE not in factor.free else None
        case Apply("div", (x, divisor)) if x is EXP_SCORE and EXP_SCORE not in divisor.free:
            return build.apply("div", const(1, FLOAT32), divisor)
        case Apply("where", (Apply("ne", (x, y)), Const(value=0), z)) if x is y:
            if strip_casts(x) is strip_casts(z) and (factor := _scaling(z)):
                zero = const(0, FLOAT32)
                return build.apply("where", build.apply("ne", factor, factor), zero, factor)
    return None


def match_back_to_back(kernel: Kernel) -> BackToBackGemm | None:
    """The attention or other chain that `kernel` computes, if all else in it merely follows."""
    if not kernel.is_flash or kernel.sequential or any(store.combine for store in kernel.stores):
        return None
    loops = inner_loops(kernel)
    if not loops[-1].free >= set(kernel.axes) or len(loops_in(loops[-1])) != len(loops):
        return None
    return as_attention(loops[-1], kernel.axes) or as_back_to_back(loops[-1], kernel.axes)


def match_attention(kernel: Kernel) -> Attention | None:
    """`match_back_to_back`, where that has a softmax."""
    return whole if isinstance(whole := match_back_to_back(kernel), Attention) else None


def matched(kernel: Kernel) -> Kernel:
    """`kernel` with the attention or GEMM that it computes recorded as its `pattern`."""
    pattern = match_back_to_back(kernel) if kernel.is_flash else match_contraction(kernel)
    return kernel if pattern is kernel.pattern else replace(kernel, pattern=pattern)


def consumers_of(outputs: Sequence[Node]) -> Consumers:
    """The def-use map of the graph that computes `outputs`."""
    consumers: dict[Node, list[Node | None]] = {node: [] for node in ancestors(outputs)}
    for node in outputs:
        consumers[node].append(None)
    for node in consumers:
        for source in node.sources:
            consumers[source].append(node)
    return consumers


def path_from_gemm(last: Node) -> list[Compute]:
    """The nodes from the latest sum of products that `last` reads up to `last`, if that is near."""
    between, pending = list[Compute](), {last}
    while pending and len(between) < _FARTHEST:
        pending.remove(node := max(pending, key=lambda node: node.serial))
        if isinstance(node, Compute) and node.scope is last.scope:
            between.append(node)
            if is_gemm(node):
                break
            pending.update(node.sources)
    else:
        return []
    inside = {between[-1]: None}
    for node in reversed(between):
        if not inside.keys().isdisjoint(node.sources):
            inside[node] = None
    return list(inside)


def inline_weights(load: Load, readers: Consumers) -> Expr | None:
    """`load`, with all that leads to it from the latest sum of products written into it.

    None unless those nodes serve nothing else. `readers` has None for whoever takes a result.
    """
    inside = path_from_gemm(source_of(load))
    serves_others = any(reader not in inside for node in inside[:-1] for reader in readers[node])
    return inline_nodes(load, inside) if inside and not serves_others else None


def inline_nodes(expr: Expr, nodes: Collection[Compute]) -> Expr:
    """`expr`, with `nodes` computed wherever it reads them."""
    done: dict[Expr, Expr] = {}

    def change(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and isinstance(old.source, Compute) and old.source in nodes:
            return within(inline(old.source, args[:-1], args[-1]))
        return rebuild(old, args)

    def within(root: Expr) -> Expr:
        return rewrite([root], change, enter=lambda part: part.reads, done=done)[0]

    return within(expr)


def variables_of(node: Compute) -> list[Var]:
    """The axes of `node` that have more than one element."""
    return [axis for axis in node.axes if isinstance(axis, Var)]
