"""Splits a node with nested loops into stages, so that the way it was spelled does not matter.

    y[i, d] = sum(exp(sum(q[i, e] * k[j, e] for e)) * v[j, d] for j)
    ->  s[i, j] = sum(q[i, e] * k[j, e] for e); p[i, j] = exp(s[i, j]); y = p @ v

Each inner loop becomes a node over only the axes that it reads, and loops that are equal up to
renaming share one. Nodes are pure, so that is always safe, and fusion may inline them again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jitnet.compiler.analysis.contraction import Contraction, as_contraction, split_factors
from jitnet.compiler.analysis.grouped import as_grouped
from jitnet.compiler.analysis.loops import is_costly, is_short, loops_in, trip_count, unrolled
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    TRUE,
    Apply,
    Assert,
    Expr,
    Fold,
    FoldResult,
    Load,
    Reduce,
    Var,
    const,
    loads,
    walk,
)
from jitnet.compiler.ir.graph import Compute, Node
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.normalize import einsum, folds, packed, ragged, softmax, winners
from jitnet.compiler.normalize.builder import GraphBuilder, freshen, masked
from jitnet.compiler.normalize.scans import Scans
from jitnet.compiler.normalize.shifts import without_shift_gradients
from jitnet.compiler.normalize.stager import NO_BOUND, Stager
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.errors import GradientError

_LOOPS = Reduce, FoldResult
_MIN_REUSE = 8  # uses of a value that repay storing it


def outermost_loops(root: Expr) -> list[Reduce | FoldResult]:
    """The float loops under `root` that are inside no other."""
    found = walk([root], lambda e: () if isinstance(e, _LOOPS) or not e.reads else e.args)
    return [e for e in found if isinstance(e, _LOOPS) and is_float(e.dtype)]


def in_stages(node: Compute, graph: GraphBuilder, is_transparent: Callable[[Node], bool]) -> Node:
    """A node with the elements of `node`, which is `node` itself if it needs no splitting.

    A softmax is also found across the nodes that are `is_transparent`.
    """
    return _split(Stager(node, graph, for_gradient=False), softmax.Matcher(is_transparent))


def for_gradient(
    node: Compute, graph: GraphBuilder, is_transparent: Callable[[Node], bool]
) -> Node:
    """Like `in_stages`. The only loops left are one rectangular reduction per node, and ragged
    sums, maxima and minima."""
    return _split(Stager(node, graph, for_gradient=True), softmax.Matcher(is_transparent))


def _split(stager: Stager, matcher: softmax.Matcher) -> Node:
    node = stager.node
    if not (outermost_loops(node.body) or matcher.match(node.body)):
        return node
    body = _Splitter(stager, matcher).top(
        without_shift_gradients(folds.solved(node.body)) if stager.for_gradient else node.body
    )
    if body is node.body or not (stager.for_gradient or stager.has_gained):
        return node
    return stager.finish(body)


class _Splitter:
    def __init__(self, stager: Stager, matcher: softmax.Matcher) -> None:
        self._stager, self._stage, self._matcher = stager, stager.stage, matcher
        self._for_gradient, self._scans = stager.for_gradient, Scans(stager, self._expr)
        self._done: dict[Expr, Expr] = {}

    def top(self, body: Expr) -> Expr:
        """`body` with its loops split. If it is one reduction, that stays in the node."""
        if isinstance(body, Reduce):
            return self._attention(body) or self._reduction(body)
        return self._expr(body)

    def _expr(self, root: Expr) -> Expr:
        """`root`, with each of its loops split."""

        def enter(expr: Expr) -> bool:
            if expr.reads and is_float(expr.dtype) and expr not in self._done:
                if found := self._attention(expr):
                    self._done[expr] = found
                elif found := einsum.rerolled_sums(expr, self._stager):
                    self._stager.has_gained, self._done[expr] = True, self._expr(found)
                elif isinstance(expr, _LOOPS):
                    self._done[expr] = self._loop(expr)
            return expr.reads and expr not in self._done and not isinstance(expr, _LOOPS)

        parts = list(walk([root], lambda expr: expr.args if enter(expr) else ()))
        done = {part: self._done[part] for part in parts if part in self._done}
        return rewrite([root], enter=lambda expr: expr.reads, done=done)[0]

    def _loop(self, loop: Reduce | FoldResult) -> Expr:
        if isinstance(loop, FoldResult):
            return self._fold(loop.fold, loop.position)
        if self._stager.is_nested(loop) and is_short(loop):
            self._stager.has_gained = True
            terms = self._expr(unrolled(loop))
            return self._stage(terms) if self._for_gradient and loop.op == "add" else terms
        return self._stage(self._reduction(loop))

    def _attention(self, expr: Expr) -> Expr | None:
        """A softmax-weighted sum, in the stages that flash attention matches."""
        if not (self._stager.can_stage(expr) and (found := self._matcher.match(expr))):
            return None
        key, score, value, if_empty = found
        if value.free <= score.free:  # the weights are not reused, as in an entropy
            return None
        if any(is_short(x) for x in outermost_loops(score) if isinstance(x, Reduce)):
            return None
        # The gradient of a bias skips no blocks on a GPU, so its window must stay a band.
        outside = walk([score], lambda x: x.args if isinstance(x, Apply | Assert) else ())
        skips = not any(isinstance(x, Load) and is_float(x.dtype) for x in outside)
        padded = self._stager.pad_for_gemm(
            Reduce("add", (key,), build.apply("mul", score, value)), skips
        )
        if padded is None:
            return None
        self._stager.has_gained = True
        parts = (self._stager.speculated(x, padded) for x in (score, value))
        score, value = (self._expr(self._with_heads_repeated(x, padded)) for x in parts)
        has_keys = ragged.without_clamps(index.at_least(key.extent, 1))
        is_real = substitute([has_keys], padded.values) if padded.inside is not TRUE else []
        weights = self._softmax(score, padded, build.all_of([*is_real, padded.is_row]))
        total = build.reduce("add", padded.over, term := build.apply("mul", weights, value))
        if gemm := as_contraction(total, self._stager.axes_of(total)):
            total = self._gemm(gemm, (gemm.a, gemm.b), padded)
        else:
            total = build.reduce("add", padded.over, masked(padded.inside, term))
        total = padded.unblocked(self._stage(total))
        return build.apply("where", has_keys, total, const(if_empty, total.dtype))

    def _with_heads_repeated(self, root: Expr, padded: ragged.Padding) -> Expr:
        """Gives each head a view of the keys or values that it shares, as in `k[h // 4, j, d]`.
        Their gradient is then one GEMM for each head, as flash attention needs, and a sum."""

        def is_shared(load: Load) -> bool:
            divides = any(
                isinstance(i, Apply) and i.op == "index_div" and not i.reads for i in load.index
            )
            return divides and is_float(load.dtype) and not {*load.index}.isdisjoint(padded.over)

        shared = filter(is_shared, loads(root) if self._for_gradient else ())
        done: dict[Expr, Expr] = {
            x: self._stager.outlined(x) for x in shared if self._stager.can_stage(x)
        }
        return rewrite([root], enter=lambda x: x.reads, done=done)[0]

    def _softmax(self, score: Expr, padded: ragged.Padding, is_real: Expr) -> Expr:
        """The weights, which are zero outside the true range, and where `is_real` is false."""

        def over_keys(op: str, term: Expr) -> Expr:
            over, [term] = freshen(padded.over, term)
            return stage(build.reduce(op, over, term))

        stage, inside = self._stage, self._stager.checked(padded.covers, padded.inside)
        score = stage(build.apply("where", inside, score, const(-math.inf, score.dtype)))
        shift = stage(build.apply("stop_gradient", over_keys("maximum", score)))
        exps = stage(build.apply("exp", build.apply("sub", score, shift)))
        return stage(masked(is_real, build.apply("div", exps, over_keys("add", exps))))

    def _gemm(self, gemm: Contraction, operands: Sequence[Expr], padded: ragged.Padding) -> Expr:
        """The padded `gemm` of `operands`. Outside the true ranges, one of them is zero."""
        operands = [
            x if isinstance(build.unwidened(x), Load) else self._stager.cleared(x, padded)
            for x in operands
        ]
        for operand in (x for x in operands if not padded.inside.free <= x.free):
            self._stager.assume_finite(operand)
        a, b = (x if isinstance(build.unwidened(x), Load) else self._stage(x) for x in operands)
        return build.reduce("add", gemm.k, build.apply("mul", a, b))

    def _reduction(self, reduction: Expr) -> Expr:
        """`reduction` with its body split, and its ranges padded where that pays."""
        if not isinstance(reduction, Reduce):
            return self._expr(reduction)
        if not all(var.extent.is_size for var in reduction.over):
            return self._ragged(reduction)
        op, over = reduction.op, reduction.over
        if gemms := einsum.rewritten(reduction, self._stager):
            self._stager.has_gained = True
            return self._expr(gemms)
        if (
            self._for_gradient
            and self._stager.can_stage(reduction)
            and winners.is_worthwhile(reduction)
        ):
            reduction = Reduce(op, over, _without_short_loops(reduction.body))
            dense = self._expr(reduction.body)
            surrogate = winners.surrogate(reduction, dense, self._stage)
            value = self._stage(build.reduce(op, over, dense))
            return build.apply("straight_through", value, surrogate)
        return self._with_stages(build.reduce(op, over, self._expr(reduction.body)))

    def _with_shared_exps(self, root: Expr) -> Expr:
        """Stages each costly function of an inner loop's result, as a softmax uses it twice."""

        def change(old: Expr, args: list[Expr]) -> Expr:
            new, nested = rebuild(old, args), self._stager.nested
            is_pointwise = (x.source in nested and x.free == new.free for x in loads(new))
            return self._stage(new) if is_costly(new) and any(is_pointwise) else new

        return rewrite([root], change, enter=lambda x: isinstance(x, Apply) and x.reads)[0]

    def _with_stages(self, reduction: Expr) -> Expr:
        """Makes nodes of the values in a rectangular reduction that are worth computing once."""
        if not isinstance(reduction, Reduce):
            return reduction
        body = self._with_shared_exps(reduction.body)
        has_staged = body is not reduction.body
        reduction = build.reduce(reduction.op, reduction.over, body)
        if gemm := as_contraction(reduction, axes := self._stager.axes_of(reduction)):
            self._stager.has_gained |= has_staged
            a, b = self._operand(gemm.a, gemm.n), self._operand(gemm.b, gemm.m)
            if (a, b) != (gemm.a, gemm.b):
                return build.reduce("add", gemm.k, build.apply("mul", a, b))
        elif self._for_gradient and isinstance(reduction, Reduce):
            if as_grouped(reduction, axes) and (operands := split_factors(body, frozenset(axes))):
                a, b = (self._operand(operand, ()) for operand in operands)
                return build.reduce("add", reduction.over, build.apply("mul", a, b))
            return build.reduce(reduction.op, reduction.over, self._hoisted(body, reduction))
        return reduction

    def _operand(self, operand: Expr, reusing: Sequence[Var]) -> Expr:
        """A GEMM's operand, as a node if its inner loop would otherwise compute it again."""
        if isinstance(build.unwidened(operand), Load):
            return operand
        read = loads(operand)
        is_gather = any(i.reads for load in read for i in load.index)
        steps = [x for x in walk([operand]) if isinstance(x, Apply) and is_float(x.dtype)]
        is_long = sum(x.reads and x.op != "cast" for x in steps) > 1
        is_slow = is_gather or is_long or any(is_costly(x) or x.op == "div" for x in steps)
        is_reused = trip_count(reusing) >= _MIN_REUSE and not all(x.source.constant for x in read)
        if self._for_gradient or (is_slow and is_reused):
            self._stager.has_gained = True
            return self._stage(operand)
        return operand

    def _hoisted(self, body: Expr, reduction: Reduce) -> Expr:
        """Stages the costly parts of `body` that ignore an axis, so that their VJPs run once."""

        def is_invariant(part: Expr) -> bool:
            return part.free < body.free and not part.free.isdisjoint(reduction.over)

        def parts(expr: Expr) -> Sequence[Expr]:
            return expr.args if isinstance(expr, Apply) and not is_invariant(expr) else ()

        done: dict[Expr, Expr] = {
            part: self._stage(part)
            for part in walk([body], parts)
            if isinstance(part, Apply) and is_invariant(part) and is_float(part.dtype)
            if any(is_costly(x) and x.reads for x in walk([part])) or len(loads(part)) > 2
        }
        return rewrite([body], enter=lambda x: x.reads, done=done)[0]

    def _ragged(self, reduction: Reduce) -> Expr:
        """Pads the ranges if that shows inner loops or a GEMM, or if the gradient needs it."""
        if self._stager.can_stage(reduction) and (structured := self._structured(reduction)):
            return structured
        floats = walk([reduction], lambda x: x.args if is_float(x.dtype) else ())
        inner = (x for x in floats if isinstance(x, Reduce | Fold))
        has_no_vjp = any(isinstance(x, Fold) or x.op == "mul" for x in inner)
        from_data = any(var.extent.reads for var in reduction.over)
        if self._for_gradient and has_no_vjp and from_data:
            first, *rest = reduction.over
            if first.extent.is_size and reduction.op in ("add", "mul"):
                row = self._expr(Reduce(reduction.op, tuple(rest), reduction.body))
                return self._reduction(build.reduce(reduction.op, [first], row))
            if found := self._packed(reduction):
                return found
        if self._for_gradient and (has_no_vjp or not from_data):
            if padded := ragged.pad_all(reduction, stays_inside=self._stager.is_checked):
                term = self._stager.speculated(reduction.body, padded)
                return self._reduction(self._masked(reduction, padded, term))
            if has_no_vjp:
                raise GradientError(NO_BOUND)
        return build.reduce(reduction.op, reduction.over, self._expr(reduction.body))

    def _packed(self, loop: Reduce | FoldResult) -> Expr | None:
        """`loop`, with the gradient of its packed form, if padding would waste too much."""
        surrogate = self._stager.can_stage(loop) and packed.surrogate(loop, self._stager)
        return build.apply("straight_through", self._stage(loop), surrogate) if surrogate else None

    def _masked(self, reduction: Reduce, padded: ragged.Padding, term: Expr) -> Expr:
        """The reduction of `term` over the padded ranges, within the true ones."""
        inside = self._stager.checked(padded.covers, padded.inside)
        neutral = const(identity(reduction.op, reduction.dtype), reduction.dtype)
        return build.reduce(reduction.op, padded.over, build.apply("where", inside, term, neutral))

    def _structured(self, reduction: Reduce) -> Expr | None:
        """The padded reduction with few masks, if it is a GEMM or has inner loops."""
        stager = self._stager
        if (padded := self._stager.pad_for_gemm(reduction)) is None:
            return None
        term = self._expr(self._stager.speculated(reduction.body, padded))
        plain = build.reduce(reduction.op, padded.over, term)
        gemm = as_contraction(plain, stager.axes_of(plain))
        if gemm and (operands := ragged.masked_operands(gemm, padded.inside)):
            total = self._gemm(
                gemm, (stager.checked(padded.covers, operands[0]), operands[1]), padded
            )
        elif gemm or any(not x.free.isdisjoint(reduction.over) for x in loops_in(reduction.body)):
            total = self._with_stages(self._masked(reduction, padded, term))
        else:
            return None
        stager.has_gained = True
        return padded.unblocked(self._stage(total)) if padded.blocks else total

    def _fold(self, fold: Fold, position: int) -> Expr:
        """A state that accumulates becomes a reduction. For a gradient, any other is a scan."""
        result = FoldResult(fold, position)
        if intervals.interval(fold.counter.extent)[1] <= 0:
            return self._expr(fold.initial[position])
        if not self._stager.can_stage(result):
            return result
        found = folds.as_accumulation(fold, position)
        needs_scan = not found or folds.needed_by(fold, [found.term])
        if self._for_gradient and needs_scan and (rows := self._packed(result)):
            return rows
        if found and self._is_worth_solving(fold, found):
            self._stager.has_gained = True
            return self._expr(found.total(fold, self._scans.with_prefixes(fold, found.term)))
        return self._scans.final(fold, position) if self._for_gradient else result

    def _is_worth_solving(self, fold: Fold, found: folds.Accumulation) -> bool:
        """In the forward pass, only if inner loops or states are then shared along an axis."""
        if self._for_gradient:
            return True
        if not (needed := folds.needed_by(fold, [found.term])):
            return any(fold.counter in x.free for x in outermost_loops(found.term))
        ignored = fold.free - folds.restricted(fold, needed).free
        is_shared = trip_count(x for x in ignored if isinstance(x, Var)) >= _MIN_REUSE
        return is_shared and fold.counter.extent.is_size


def _without_short_loops(root: Expr) -> Expr:
    short = (x for x in outermost_loops(root) if isinstance(x, Reduce) and is_short(x))
    return rewrite([root], enter=lambda x: x.reads, done={x: unrolled(x) for x in short})[0]
