"""Matches attention, softmax(Q @ K.T) @ V, and other back-to-back GEMMs, which run as one kernel.

The kernel stays an ordinary nest of reductions, so any backend can also run it as plain loops. Each
GEMM of the FlashAttention backward pass is such a pair, with a pointwise function for the softmax.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from jitnet.compiler.analysis.contraction import Contraction, match_contraction
from jitnet.compiler.analysis.loops import inner_loops, loops_in
from jitnet.compiler.analysis.masks import LOWEST
from jitnet.compiler.ir.dtypes import FLOAT32, is_half
from jitnet.compiler.ir.expr import (
    Apply,
    Carry,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    const,
    walk,
)
from jitnet.compiler.ir.graph import Compute, Node, ancestors
from jitnet.compiler.ir.kernel import Kernel, Pattern, Shrunk
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline, rebuild, rewrite, substitute

Consumers: TypeAlias = Mapping[Node, Collection[Node | None]]
"""Every node of a graph in order, with the nodes that read it. None stands for the caller."""

ROW_MAX, ROW_SUM = Carry(-1, FLOAT32), Carry(-2, FLOAT32)
"""Placeholders for the softmax statistics m = max(score) and l = sum(exp(score - m))."""

EXP_SCORE = Carry(-3, FLOAT32)
"""The placeholder for p = exp(score - m)."""

_MAX_PATH = 24  # nodes between the two GEMMs


@dataclass(frozen=True, eq=False, repr=False)
class Statistic(Compute):
    """A softmax statistic: one value per row, always in float32 and row-major."""


@dataclass(frozen=True, eq=False, repr=False)
class Recomputed(Statistic):
    """Scores, or their gradient, computed again for a reader that cannot do so in registers."""


def has_free_layout(node: object) -> bool:
    """Whether `node` is an ordinary computed value, whose type and strides a pass may change."""
    return isinstance(node, Compute | Shrunk) and not isinstance(node, Statistic)


@dataclass(frozen=True)
class BackToBackGemm(Pattern):
    """The GEMM `pv`, whose K is the keys and whose A is a function of the `inner` GEMMs."""

    pv: Contraction
    inner: tuple[Contraction, ...]
    """QK^T, and in the backward pass also dO V^T. Their A has the queries, and their B the keys."""

    @property
    def qk(self) -> Contraction:
        """The GEMM that gives the scores."""
        return self.inner[0]

    @property
    def queries(self) -> tuple[Var, ...]:
        """The axes that neither the keys nor the values depend on."""
        return self.pv.m


@dataclass(frozen=True)
class Attention(BackToBackGemm):
    """A back-to-back GEMM whose weights are the softmax of `score` over the keys."""

    score: Expr
    """An expression of `qk.reduction`: the scaled and masked score."""
    normalizer: Expr
    """The factor that turns `EXP_SCORE` into a weight, in terms of `ROW_MAX` and `ROW_SUM`."""
    statistics: Mapping[Expr, Expr]
    """The two reductions over the keys, each in terms of the same placeholders."""
    dropout: Expr = EXP_SCORE
    """`EXP_SCORE`, with the masks and factors that the weights get after the softmax."""

    @property
    def has_dropout(self) -> bool:
        return self.dropout is not EXP_SCORE

    @property
    def queries(self) -> tuple[Var, ...]:
        """The M axes of both GEMMs. Heads may share their values but not their keys."""
        return tuple(axis for axis in self.pv.m if axis in self.qk.m)


def strip_casts(expr: Expr) -> Expr:
    """`expr` without the casts to and from 16-bit floats around it."""
    while isinstance(expr, Apply) and expr.op == "cast":
        if not (is_half(expr.dtype) or is_half(expr.args[0].dtype)):
            break
        expr = expr.args[0]
    return expr


def as_plain_gemm(
    reduction: Expr, axes: Sequence[Var], b_axis: Expr | None = None
) -> Contraction | None:
    """Matches `sum(a * b)`. B is the operand that reads `b_axis`, or else has no loops."""
    match reduction:
        case Reduce("add", _, Apply("mul", (first, second))) if reduction.dtype == FLOAT32:
            if b_axis in first.free if b_axis else loops_in(second):
                first, second = second, first
            m = tuple(axis for axis in axes if axis in first.free - second.free)
            n = tuple(axis for axis in axes if axis in second.free - first.free)
            is_rectangular = all(var.extent.is_size for var in reduction.over)
            if m and n and is_rectangular and not loops_in(second):
                return Contraction(reduction, first, second, m, n)
    return None


def is_gemm(node: Node) -> bool:
    """Whether `node` is `sum(a * b)` with both M and N axes."""
    return isinstance(node, Compute) and as_plain_gemm(node.body, variables_of(node)) is not None


def as_back_to_back(reduction: Expr, axes: Sequence[Var]) -> BackToBackGemm | None:
    """Matches a GEMM over `axes` whose A has no loops but one or two inner GEMMs."""
    pv = as_plain_gemm(reduction, axes)
    if pv is None or len(pv.k) != 1:
        return None
    [key], loops = pv.k, loops_in(pv.a)
    found = (as_plain_gemm(loop, (*axes, key), b_axis=key) for loop in loops)
    inner = tuple(
        gemm
        for gemm in found
        if gemm and key in gemm.n and gemm.b.free.isdisjoint(pv.m)
        if not loops_in(gemm.a)
    )
    return BackToBackGemm(pv, inner) if len(inner) == len(loops) in (1, 2) else None


def as_attention(reduction: Expr, axes: Sequence[Var]) -> Attention | None:
    """Matches a GEMM over `axes` whose A is the softmax of another GEMM."""
    pv = as_plain_gemm(reduction, axes)
    if pv is None or len(pv.k) != 1:
        return None
    [key], (weight, dropout) = pv.k, _split_dropout(pv.a)
    along_keys = walk([weight], lambda part: part.args if key in part.free else ())
    exps = (x for x in along_keys if isinstance(x, Apply) and x.op == "exp" and key in x.free)
    match [*exps][-1:]:
        case [Apply(args=(Apply("sub", (score, shift)),)) as exp_score] if (
            len(loops_in(score)) == 1
        ):
            qk = as_plain_gemm(loops_in(score)[0], (*axes, key), b_axis=key)
            statistics = _statistics(weight, key, exp_score, score, shift)
            scale = statistics and _normalizer(weight, exp_score, statistics)
            if qk and statistics and scale and key in qk.n and pv.b.free >= {*qk.n}:
                match = Attention(pv, (qk,), score, scale, statistics, dropout)
                return match if match.queries else None
    return None


def _split_dropout(weight: Expr) -> tuple[Expr, Expr]:
    """Splits `weight` into a softmax, and the masks and factors around it, which have no loops."""
    match strip_casts(weight):
        case Apply("where", (_, inner, Const(value=0))) | Apply("div", (inner, _)) as outer:
            pass
        case Apply("mul", (left, right)) as outer:
            inner = left if loops_in(left) else right
        case _:
            return weight, EXP_SCORE
    if outer.dtype != FLOAT32 or sum(bool(loops_in(arg)) for arg in outer.args) > 1:
        return weight, EXP_SCORE
    softmax, dropout = _split_dropout(inner)
    return softmax, rebuild(outer, [dropout if arg is inner else arg for arg in outer.args])


def _statistics(
    weight: Expr, key: Var, exp_score: Expr, score: Expr, shift: Expr
) -> dict[Expr, Expr] | None:
    """Finds the row max of `score` and the row sum in `weight`, if that max is the `shift`."""

    def over_keys(op: str, body: Expr) -> Expr | None:
        for x in loops_in(weight):
            is_over_keys = isinstance(x, Reduce) and x.op == op and _spans(x, key)
            if is_over_keys and [x.args[-1]] == substitute([body], {key: x.args[0]}):
                return x
        return None

    row_max, row_sum = over_keys("maximum", score), over_keys("add", exp_score)
    if row_max is None or row_sum is None:
        return None
    [shift] = rewrite([shift], done={row_max: ROW_MAX})
    if shift is ROW_MAX:  # a row of minus infinities then sums to NaN
        nan_or_zero = build.apply("sub", ROW_MAX, ROW_MAX)
        return {row_max: ROW_MAX, row_sum: build.apply("add", ROW_SUM, nan_or_zero)}
    return {row_max: ROW_MAX, row_sum: ROW_SUM} if shift is finite(ROW_MAX) else None


def _normalizer(weight: Expr, exp_score: Expr, statistics: Mapping[Expr, Expr]) -> Expr | None:
    """The factor of `exp_score` in `weight`, if it depends only on the row statistics."""
    sums = {loop: state for loop, state in statistics.items() if state is not ROW_MAX}
    [weight] = rewrite([weight], done={exp_score: EXP_SCORE, **sums})
    return _scaling(weight) if weight.free <= {EXP_SCORE, ROW_MAX, ROW_SUM} else None


def _spans(reduction: Reduce, key: Var) -> bool:
    return len(reduction.over) == 1 and reduction.over[0].extent is key.extent


def finite(row_max: Expr) -> Expr:
    """`row_max`, or zero for a row that sees no key."""
    return build.apply("where", build.apply("eq", row_max, LOWEST), const(0, FLOAT32), row_max)


def split_scale(score: Expr, gemm: Expr) -> tuple[Expr, float | None]:
    """Splits `score` into `gemm` and a positive scale; None if it is not that."""
    match score:
        case Apply("mul" | "div" as op, (x, Const(value=k))) if x is gemm and 0 < k < math.inf:
            return gemm, k if op == "mul" else 1 / k
    return score, 1.0 if score is gemm else None


def _scaling(weight: Expr) -> Expr | None:
    """The factor of `EXP_SCORE` in `weight`. NaN fills a whole row or none of it."""
    match strip_casts(weight):
        case Apply("mul", (x, y)) if EXP_SCORE in (x, y):
            scale: Expr | None = y if x is EXP_SCORE else x
            return scale if scale and EXP_SCORE not in scale.free else None
        case Apply("div", (x, divisor)) if x is EXP_SCORE and EXP_SCORE not in divisor.free:
            return build.apply("div", const(1, FLOAT32), divisor)
        case Apply("where", (Apply("ne", (x, y)), Const(value=0), z)) if x is y:
            if strip_casts(x) is strip_casts(z) and (scale := _scaling(z)):
                zero = const(0, FLOAT32)
                return build.apply("where", build.apply("ne", scale, scale), zero, scale)
    return None


def match_back_to_back(kernel: Kernel) -> BackToBackGemm | None:
    """The back-to-back GEMM that `kernel` computes, if the rest is its epilogue."""
    if not kernel.is_flash or kernel.sequential or any(store.combine for store in kernel.stores):
        return None
    loops = inner_loops(kernel)
    if not loops[-1].free >= set(kernel.axes) or len(loops_in(loops[-1])) != len(loops):
        return None
    return as_attention(loops[-1], kernel.axes) or as_back_to_back(loops[-1], kernel.axes)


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
    """The nodes from the latest GEMM that `last` depends on up to `last`, if it is near."""
    between, pending = list[Compute](), {last}
    while pending and len(between) < _MAX_PATH:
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


def has_softmax(last: Node) -> bool:
    """Whether a sum and an exponential lie between the latest GEMM and `last`."""
    bodies = [node.body for node in path_from_gemm(last)[1:]]
    has_sum = any(isinstance(body, Reduce) and body.op == "add" for body in bodies)
    return has_sum and any(isinstance(x, Apply) and x.op in ("exp", "exp2") for x in walk(bodies))


def inline_nodes(expr: Expr, nodes: Collection[Compute]) -> Expr:
    """`expr`, with `nodes` inlined wherever it loads them."""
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
