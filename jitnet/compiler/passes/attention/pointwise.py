"""Back-to-back GEMMs whose weights are a pointwise function of the scores, and so are never stored.

    S = Q @ K.T; P = sigmoid(S); O = P @ V    ->    O = sigmoid(Q @ K.T) @ V, in one kernel

That covers attention without a softmax, its gradients, and a FlashAttention backward pass that is
given the forward pass's statistics. It applies only if nothing but such GEMMs consumes the scores.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from jitnet.compiler.analysis.attention import (
    EXP_SCORE,
    Consumers,
    Statistic,
    as_plain_gemm,
    inline_nodes,
    is_gemm,
    variables_of,
)
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.analysis.masks import strip_masks
from jitnet.compiler.ir.dtypes import FLOAT32, is_half
from jitnet.compiler.ir.expr import Apply, Expr, Load, loads, walk
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.passes.attention.backward import (
    MAX_INSIDE,
    FlashGemm,
    back_to_back,
    weights_of,
)
from jitnet.compiler.passes.attention.factoring import factor_of
from jitnet.compiler.passes.attention.softmax import MatchFailure, exponent
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import CostModel


def pointwise_attention(
    consumers: Consumers, others: Collection[Node], cost_model: CostModel
) -> dict[Node, FlashGemm]:
    """Finds the GEMMs that are to compute their weights from the scores, and how.

    `others` are the GEMMs that already do so for a softmax.
    """
    found: dict[Node, FlashGemm] = {}
    taken = set(others)
    for scores in filter(_is_batched_gemm, consumers if cost_model.has_flash_backward else ()):
        assert isinstance(scores, Compute)
        with contextlib.suppress(MatchFailure):
            inside, ends = _around(scores, consumers)
            if taken.isdisjoint([*inside, *ends]):
                rows = _row_major_copies(inside)
                found |= {gemm: _flash_gemm(gemm, inside, rows, cost_model) for gemm in ends}
                taken.update(inside, ends)
    return found


def _is_batched_gemm(node: Node) -> bool:
    """A GEMM that shares one operand among all rows is a layer, and is fast enough by itself."""
    if not isinstance(node, Compute):
        return False
    gemm = as_plain_gemm(node.body, axes := variables_of(node))
    return bool(gemm and len(gemm.m) + len(gemm.n) < len(axes))


def _around(scores: Compute, consumers: Consumers) -> tuple[list[Compute], list[Compute]]:
    """The nodes of the size of `scores` that connect with it, and the GEMMs that consume them."""
    inside, ends, size = [scores], dict[Compute, None](), estimate(*scores.shape)
    for node in inside:
        sources = (x for x in node.sources if not is_gemm(node) and _follows_gemm(x, size))
        for other in (*consumers[node], *sources):
            if not isinstance(other, Compute) or other.scope is not scores.scope:
                raise MatchFailure
            if other in consumers[node] and is_gemm(other):
                ends[other] = None
            elif (loops_in(other.body) and not is_gemm(other)) or len(inside) > MAX_INSIDE:
                raise MatchFailure
            elif other not in inside:
                inside.append(other)
    if not ends.keys().isdisjoint(inside):
        raise MatchFailure
    return inside, list(ends)


def _follows_gemm(node: Node, size: int, depth: int = 8) -> bool:
    """Whether `node` is a GEMM of that size, or a pointwise function of one."""
    if not (depth and isinstance(node, Compute) and estimate(*node.shape) == size):
        return False
    if loops_in(node.body):
        return _is_batched_gemm(node)
    return any(_follows_gemm(source, size, depth - 1) for source in node.sources)


def _row_major_copies(inside: list[Compute]) -> dict[Node, Statistic]:
    """A copy of each reduction that the weights read, so that a step loads its part in vectors."""
    sources = (x for node in inside if not is_gemm(node) for x in node.sources if x not in inside)
    return {
        x: Statistic(
            x.shape, x.dtype, x.axes, build.load(x, x.axes), origin=x.origin, scope=x.scope
        )
        for x in sources
        if isinstance(x, Compute) and x.scope is inside[0].scope and loops_in(x.body)
    }


def _flash_gemm(
    gemm: Compute, inside: list[Compute], rows: dict[Node, Statistic], cost_model: CostModel
) -> FlashGemm:
    weights = weights_of(gemm, inside)
    formula = _unrounded(inline_nodes(weights.body, inside))
    copied = {x: rows[source_of(x)] for x in loads(formula) if x.source in rows}
    [formula] = rewrite([formula], done={x: Load(y, x.index, x.mask) for x, y in copied.items()})
    flash = FlashGemm(weights, _with_masks_outermost(formula), tuple(copied.values()))
    found = back_to_back(gemm, flash, cost_model)
    # The kernel rounds the weights to the values' type, which unbounded ones might not fit.
    if build.unwidened(found.pv.b).dtype != weights.dtype:
        raise MatchFailure
    return flash


def _unrounded(weight: Expr) -> Expr:
    """A 16-bit weight in float32, without its last rounding, which the kernel does anyway."""
    match weight:
        case Apply("cast", (wide,)) if is_half(weight.dtype) and wide.dtype == FLOAT32:
            return wide
        case Apply("where", (condition, *choices)) if is_half(weight.dtype):
            return build.apply("where", condition, *map(_unrounded, choices))
    return build.cast(weight, FLOAT32)


def _with_masks_outermost(weight: Expr) -> Expr:
    """A multiple of `exp(score - shift)` in base 2, and with the masks of `score` around it."""
    match [x for x in walk([weight]) if isinstance(x, Apply) and x.op == "exp" and loops_in(x)]:
        case [Apply(args=(Apply("sub", (score, shift)),)) as exp] if not loops_in(shift):
            factor = factor_of(EXP_SCORE, *rewrite([weight], done={exp: EXP_SCORE}))
            conditions, score = strip_masks(score)
            if factor and exp.dtype == FLOAT32 and len(gemms := loops_in(score)) == 1:
                power = exponent(score, gemms[0], shift, lambda x: x)
                weight = build.apply("mul", build.apply("exp2", power), factor)
                for condition in conditions:
                    weight = masked(condition, weight)
    return weight
