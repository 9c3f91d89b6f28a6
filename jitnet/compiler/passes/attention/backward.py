"""The FlashAttention backward pass: recomputes attention's weights P instead of storing them.

    P = softmax(Q @ K.T); O = P @ V; dV = P.T @ dO
    ->  O, m, l = attention(Q, K, V); dV = (exp(Q @ K.T - m) / l).T @ dO    and likewise dQ and dK

It applies only if the target can run each GEMM that consumes P back to back with QK^T. Any other
reduction or scatter of dS, such as the gradient of a bias, gets `Recomputed` scores of its own,
which `tile_scores` then keeps to one block.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.attention import (
    EXP_SCORE,
    ROW_MAX,
    ROW_SUM,
    Attention,
    BackToBackGemm,
    Consumers,
    Recomputed,
    Statistic,
    as_attention,
    as_back_to_back,
    is_gemm,
    path_from_gemm,
    variables_of,
)
from jitnet.compiler.analysis.contraction import operands_of
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.autodiff.scalar import Formula
from jitnet.compiler.ir.dtypes import FLOAT32, DType, is_float, is_half
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Load, Reduce, loads
from jitnet.compiler.ir.graph import Compute, Node, Scatter
from jitnet.compiler.ir.kernel import Store
from jitnet.compiler.normalize.builder import GraphBuilder, freshen, read
from jitnet.compiler.passes.attention.factoring import are_equal_by_cases, factor_of
from jitnet.compiler.passes.attention.softmax import DELTA, MatchFailure, Softmax
from jitnet.compiler.passes.fusion.group import precision_of
from jitnet.compiler.passes.mixed_precision import storage_type
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline, rewrite, substitute
from jitnet.compiler.target import CostModel

MAX_INSIDE = 64  # nodes between the GEMMs


class FlashGemm(NamedTuple):
    """A GEMM that computes `formula`, over the axes of `weights`, instead of loading those.

    If it stands for `weights` themselves, then it is what the readers that are no GEMMs compute.
    """

    weights: Compute
    formula: Expr
    added: Sequence[Node] = ()
    """New nodes that must precede the GEMM."""
    kept: Sequence[Statistic] = ()
    """The statistics that its kernel also stores, at the index `row`."""
    row: Sequence[Expr] = ()
    result: Node | None = None
    """The node that ends that kernel. It must not be fused into a later consumer."""

    def at_index(self, load: Load) -> list[Expr]:
        """`formula` and then `row`, at the index of `load`."""
        indices = dict(zip(self.weights.axes, load.index, strict=True))
        return substitute([self.formula, *self.row], indices)

    def at(self, load: Load) -> tuple[Expr, list[Store]]:
        """The formula and the extra stores, for a kernel that reads the weights by `load`."""
        formula, *row = self.at_index(load)
        return formula, [Store(node, tuple(row), inline(node, row)) for node in self.kept]


def flash_backward(consumers: Consumers, cost_model: CostModel) -> dict[Node, FlashGemm]:
    """Finds the GEMMs that are to recompute attention weights, and how."""
    found: dict[Node, FlashGemm] = {}
    for row_max in filter(_is_row_max, consumers if cost_model.has_flash_backward else ()):
        assert isinstance(row_max, Compute)
        with contextlib.suppress(MatchFailure):
            new = _Rewriter(*_around(row_max, consumers), consumers, cost_model).gemms
            if found.keys().isdisjoint(new):  # both operands of a GEMM may be softmaxes
                found |= new
    return found


def with_new_nodes(nodes: Sequence[Node], found: Mapping[Node, FlashGemm]) -> Sequence[Node]:
    """`nodes`, with those that the rewrite added inserted in topological order."""
    groups = ((*found[node].added, node) if node in found else (node,) for node in nodes)
    return list(dict.fromkeys(node for group in groups for node in group)) if found else nodes


def _is_row_max(node: Node) -> bool:
    match node:
        case Compute(body=Reduce("maximum", (_,))):
            return node.dtype == FLOAT32
    return False


def _around(row_max: Compute, consumers: Consumers) -> tuple[Softmax, list[Compute]]:
    """The softmax that `row_max` belongs to, and the GEMMs that consume what follows it."""
    starts = path_from_gemm(row_max)[:1]
    inside, ends = _following(starts, consumers, row_max)
    sources = (_before_maps(source) for node in inside for source in node.sources)
    later = {x for x in sources if isinstance(x, Compute) and x.serial > row_max.serial}
    starts += [node for node in later if is_gemm(node) and node not in ends]
    if len(starts) + len(ends) < 3:  # fusion finds a lone attention by itself
        raise MatchFailure
    inside, ends = _following(starts, consumers, row_max)
    sums = [x for x in inside if isinstance(x.body, Reduce) and x not in (*starts, row_max)]
    if row_max not in inside or any(node.scope is not row_max.scope for node in (*inside, *ends)):
        raise MatchFailure
    return Softmax(row_max, inside, sums), ends


def _following(
    starts: Sequence[Compute], consumers: Consumers, row_max: Compute
) -> tuple[list[Compute], list[Compute]]:
    """`starts` with their consumers up to the next GEMMs, and those GEMMs, both in order."""
    inside, ends = list(starts), set[Compute]()
    for reader in (reader for node in inside for reader in consumers[node]):
        if _is_other_sum(reader, row_max):
            continue
        if not isinstance(reader, Compute) or len(inside) > MAX_INSIDE:
            raise MatchFailure
        if is_gemm(reader):
            ends.add(reader)
        elif reader not in inside:
            inside.append(reader)
    return sorted(inside, key=lambda x: x.serial), sorted(ends, key=lambda x: x.serial)


def _is_other_sum(node: Node | None, row_max: Compute) -> bool:
    """Whether `node` adds up scores in another way than a GEMM or a softmax does."""
    match node:
        case Compute(body=Reduce("add", over)):
            return not is_gemm(node) and (len(over) > 1 or node.shape != row_max.shape)
        case Compute(body=Apply("add") as body):  # a short sum, which has been unrolled
            terms = operands_of("add", body)
            return (
                len({*terms}) > 1
                and len(node.sources) == 1
                and all(isinstance(x, Load) for x in terms)
            )
    return isinstance(node, Scatter) and node.combine == "add"


def _before_maps(node: Node) -> Node:
    """Follows `node` back through pointwise nodes, by the newest tensor of floats."""
    while isinstance(node, Compute) and not isinstance(node.body, Reduce):
        if not (sources := [x for x in node.sources if x.shape and is_float(x.dtype)]):
            break
        node = max(sources, key=lambda source: source.serial)
    return node


def weights_of(gemm: Compute, inside: Collection[Compute]) -> Compute:
    """The one pointwise node among `inside` that `gemm` reads, or else raises `MatchFailure`."""
    match [load for load in loads(gemm.body) if load.source in inside]:
        case [Load(Compute(body=Apply()) as weights, _, mask)] if mask is TRUE:
            return weights
    raise MatchFailure


def back_to_back(gemm: Compute, flash: FlashGemm, cost_model: CostModel) -> BackToBackGemm:
    """`gemm` with its weights inlined. Raises `MatchFailure` unless that can be one kernel."""
    match = as_back_to_back(_with_weights(gemm, flash)[0], variables_of(gemm))
    if not (match and cost_model.supports_flash_attention(match, precision_of(gemm))):
        raise MatchFailure
    return match


def _with_weights(gemm: Compute, flash: FlashGemm) -> tuple[Expr, list[Expr]]:
    """The reduction of `gemm` with its weights inlined, and the softmax's row index there."""
    [load] = (load for load in loads(gemm.body) if load.source is flash.weights)
    formula, *row = flash.at_index(load)
    return rewrite([gemm.body], done={load: formula})[0], row


class _Forward(NamedTuple):
    gemm: Compute
    flash: FlashGemm
    attention: Attention
    indices: dict[Expr, Expr]
    """The axis of the row max for each batch and M axis of `gemm`."""


class _Rewriter:
    """Computes the `gemms` of one softmax, or raises `MatchFailure`."""

    def __init__(
        self,
        softmax: Softmax,
        gemms: Sequence[Compute],
        consumers: Consumers,
        cost_model: CostModel,
    ) -> None:
        self._softmax, self._cost_model = softmax, cost_model
        self._statistics: dict[Expr, Statistic] = {}
        self._kept: list[Statistic] = []
        self._added: list[Node] = []
        early = (x for x in self._forwards(gemms) if _precedes_others(x.gemm, gemms, consumers))
        self._forward = next(early, None) or self._statistics_forward(gemms[0])
        first = self._forward.gemm
        self._result = _rounding(first, consumers)
        others = [gemm for gemm in gemms if gemm is not first]
        if not others:
            raise MatchFailure
        self.gemms: dict[Node, FlashGemm] = {gemm: self._backward_gemm(gemm) for gemm in others}
        self.gemms[first] = self._forward.flash._replace(kept=self._kept, result=self._result)
        for node in softmax.inside:
            is_read = any(_is_other_sum(x, softmax.row_max) for x in consumers[node])
            if is_read and node.serial >= softmax.row_max.serial:
                self.gemms[node] = self._for_other_readers(node)

    def _for_other_readers(self, weights: Compute) -> FlashGemm:
        formula, nodes = self._recomputed(weights, weights), dict[Expr, Recomputed]()
        needed = {self._result, *(source for node in self._added for source in node.sources)}
        if any(x.serial > weights.serial for x in needed.difference(self._added, self._kept)):
            raise MatchFailure
        for gemm in loops_in(formula):
            axes = tuple(axis for axis in weights.axes if axis in gemm.free)
            shape, origin = tuple(map(build.extent, axes)), weights.origin
            nodes[gemm] = Recomputed(shape, FLOAT32, axes, gemm, origin=origin, scope=weights.scope)
        [formula] = rewrite([formula], done={x: build.load(y, y.axes) for x, y in nodes.items()})
        return FlashGemm(weights, formula, (*self._added, *nodes.values()))

    def _recomputed(self, weights: Compute, reader: Compute) -> Expr:
        stored = functools.partial(self._statistic, low=storage_type(precision_of(reader)))
        low = storage_type(precision_of(self._forward.gemm))
        return self._softmax.recomputed(weights.body, low, stored)

    def _forwards(self, gemms: Sequence[Compute]) -> Iterator[_Forward]:
        for gemm in gemms:
            weights = weights_of(gemm, self._softmax.inside)
            formula = self._softmax.inlined(weights.body)
            flash = FlashGemm(weights, formula, row=self._softmax.row_of(weights.body))
            if forward := self._as_forward(gemm, flash):
                yield forward

    def _as_forward(self, gemm: Compute, flash: FlashGemm) -> _Forward | None:
        """Matches `gemm` as O = P @ V: it visits each row once, with the V that dP reads."""
        row_max, (reduction, row) = self._softmax.row_max, _with_weights(gemm, flash)
        attention = as_attention(reduction, variables_of(gemm))
        supports = self._cost_model.supports_flash_attention
        if not attention or not supports(attention, precision_of(gemm)):
            return None
        outer = [axis for axis in variables_of(gemm) if axis not in attention.pv.n]
        if Counter(row) != Counter(outer) or tuple(map(build.extent, row)) != row_max.shape:
            return None
        forward = _Forward(gemm, flash, attention, dict(zip(row, row_max.axes, strict=True)))
        return forward if self._gives_delta(forward) else None

    def _gives_delta(self, forward: _Forward) -> bool:
        """Whether `DELTA` can be computed from the result of `forward`."""
        dp_gemm, pv = self._softmax.dp_gemm, forward.attention.pv
        if dp_gemm is None:
            return True
        own, theirs = (*pv.k, *pv.n), (self._softmax.key, *dp_gemm.k)
        if [var.extent for var in own] != [var.extent for var in theirs]:
            return False
        indices = forward.indices | dict(zip(own, theirs, strict=True))
        dropout = factor_of(EXP_SCORE, forward.attention.dropout) or EXP_SCORE
        value, dropout = substitute([pv.b, dropout], indices)
        is_same = value is dp_gemm.b and are_equal_by_cases(dropout, self._softmax.dropout)
        return is_same and _is_reciprocal(forward.attention.normalizer)

    def _statistics_forward(self, first: Compute) -> _Forward:
        """Adds a forward attention for its statistics, where nothing else needs O."""
        softmax = self._softmax
        row_max, dp_gemm, exp_score = softmax.row_max, softmax.dp_gemm, softmax.exp_score
        if not (dp_gemm and exp_score):
            raise MatchFailure
        make = GraphBuilder(row_max.origin, row_max.scope)
        p = Formula(exp_score) / Formula(ROW_SUM).maximum(1) * Formula(softmax.dropout)
        (step, column), (weight, value) = freshen([softmax.key, *dp_gemm.k], p.expr, dp_gemm.b)
        weights = make.over((*row_max.axes, step), softmax.inlined(weight))
        term = build.apply("mul", build.load(weights, weights.axes), value)
        gemm = make.over((*row_max.axes, column), build.reduce("add", [step], term))
        self._added += [weights, gemm]
        forward = self._as_forward(gemm, FlashGemm(weights, weights.body, row=row_max.axes))
        operands = loads(value, softmax.dropout)
        if not forward or any(load.source.serial > first.serial for load in operands):
            raise MatchFailure
        return forward

    def _backward_gemm(self, gemm: Compute) -> FlashGemm:
        formula = self._recomputed(weights := weights_of(gemm, self._softmax.inside), gemm)
        flash = FlashGemm(weights, formula, tuple(self._added))
        back_to_back(gemm, flash, self._cost_model)
        return flash

    def _statistic(self, formula: Expr, low: DType | None = None) -> Statistic:
        """The node for a formula of a row. The forward kernel stores those without `DELTA`."""
        if formula not in self._statistics:
            row_max, is_kept = self._softmax.row_max, DELTA not in formula.free
            inlined, origin, scope = self._softmax.inlined, row_max.origin, row_max.scope
            body = inlined(formula) if is_kept else self._with_delta(formula, low)
            node = self._statistics[formula] = Statistic(
                row_max.shape, FLOAT32, row_max.axes, body, origin=origin, scope=scope
            )
            (self._kept if is_kept else self._added).append(node)
        return self._statistics[formula]

    def _with_delta(self, formula: Expr, low: DType | None) -> Expr:
        """`formula`, with `DELTA` computed as rowsum(dO * O).

        It must cancel against dP, so dO is rounded to `low` as it is in that GEMM.
        """
        row_max, dp_gemm = self._softmax.row_max, self._softmax.dp_gemm
        gemm, _, attention, indices = self._forward
        assert dp_gemm is not None
        indices = indices | dict(zip(attention.pv.n, dp_gemm.k, strict=True))
        output, cotangent = read(self._result, substitute(gemm.axes, indices)), dp_gemm.a
        if low is not None and build.unwidened(cotangent) is cotangent:
            cotangent = build.cast(build.cast(cotangent, low), FLOAT32)
        reduction = build.reduce("add", dp_gemm.k, build.apply("mul", cotangent, output))
        sums = GraphBuilder(row_max.origin, row_max.scope).over(row_max.axes, reduction)
        self._added.append(sums)
        unweighted = build.apply("div", build.load(sums, row_max.axes), attention.normalizer)
        [formula] = substitute([formula], {DELTA: unweighted})
        states = (state for state in (ROW_MAX, ROW_SUM) if state in formula.free)
        known: dict[Expr, Expr] = {x: build.load(self._statistic(x), row_max.axes) for x in states}
        return substitute([formula], known)[0]


def _precedes_others(gemm: Compute, gemms: Sequence[Compute], consumers: Consumers) -> bool:
    """Whether the result of `gemm`, and so its statistics, are ready for the rest of `gemms`."""
    return all(_rounding(gemm, consumers).serial < x.serial for x in gemms if x is not gemm)


def _rounding(gemm: Compute, consumers: Consumers) -> Node:
    """The only consumer of `gemm` if that merely casts it to 16 bits, and else `gemm`."""
    match list(consumers.get(gemm, ())):
        case [Compute(axes=axes, body=Apply("cast", (Load(_, position, mask),))) as node]:
            is_pointwise = (position, mask, node.shape) == (axes, TRUE, gemm.shape)
            if is_pointwise and node.scope is gemm.scope and is_half(node.dtype):
                return node
    return gemm


def _is_reciprocal(factor: Expr) -> bool:
    """Whether `factor` is zero only for a row of NaN, and so can be divided out."""
    match factor:
        case Apply("where", (Apply("ne", (x, y)), _, z)) if x is y is z:
            return _is_reciprocal(z)
        case Apply("div", (Const(value=1), _)):
            return True
    return False
