"""The attention schedule: a block for each tile of queries, and the scores never leave registers.

Each step scores a tile of keys and mixes their values. The two products take turns, so the weights
reuse the scores' registers and more blocks fit. Powers are taken from a *level* that trails a row's
greatest score. Only when that has risen far does the level follow, and the sums so far fade.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnet.backends.cuda import blockings, widths
from jitnet.backends.cuda.feeding import Span, TileWriter, for_result
from jitnet.backends.cuda.targets import WARP, Target
from jitnet.backends.cuda.writer import ThreadWriter
from jitnet.compiler import build, index, polynomials
from jitnet.compiler.attention import LOWEST, PEAK, TOTAL, Attention, attention_of, peeled
from jitnet.compiler.dtypes import FLOAT32, DType
from jitnet.compiler.ir import FALSE, ONE, TRUE, ZERO, Apply, Const, Expr, Var, const, loads
from jitnet.compiler.polynomials import add, mul, sub
from jitnet.compiler.program import Kernel
from jitnet.compiler.rewriting import rewrite, substitute, substitute_where

# A tile of two rows, one a query, broadcasts over the thread's pairs of scores. The level starts at
# the lowest finite number, so that a hidden score never meets another infinity.
_START = """\
peak, total = tile(f32(-inf), 2, 1), tile(f32(0), 2, 1)
level, sums = tile(f32(-3.4028234663852886e38), 2, 1), no_sums()"""
_SOFTEN = """\
peak = peaks(scores, peak)
lag = (level - peak * {before}) * {after}
risen = lag < -{slack}
if either(risen):
    fade = where(risen, rough_exp2(lag), 1.0)
    level, total, sums = where(risen, peak * {before}, level), total * fade, scaled(sums, fade)
powers = rough_exp2(fma(scores, {before}, -level) * {after})
total = total + row_sums(powers)"""
_SETTLE = """\
lag = (level - peak * {before}) * {after}
fade = where(lag < 0.0, rough_exp2(lag), 1.0)"""
_SLACK = 8.0  # doublings by which a weight may exceed one, well within the range of a half


def schedule(kernel: Kernel, target: Target) -> ThreadWriter | None:
    """The writer that holds the source; None unless this is attention that suits blocks."""
    whole = attention_of(kernel)
    dtype = whole and blockings.factor_type(whole, kernel.precision, target)
    return _AttentionWriter(kernel, whole, dtype, target) if whole and dtype else None


def _unscaled(score: Expr, dot: Expr) -> tuple[Expr, float | None]:
    """`score` without its positive factor and that factor, if it does nothing else but mask."""
    match score:
        case Apply("where", (seen, inner, other)) if other is LOWEST:
            rest, factor = _unscaled(inner, dot)
            return build.apply("where", seen, rest, other), factor
        case Apply("mul" | "div" as op, (x, Const(value=k))) if x is dot and 0 < k < math.inf:
            return dot, k if op == "mul" else 1 / k
    return score, 1.0 if score is dot else None


def _in_doublings(score: Expr, dot: Expr) -> tuple[Expr, dict[str, float]]:
    """What to compute of `score`, and what to scale that by before and after the level is taken.

    A huge bias must cancel before it is scaled; plain scores can do both at once.
    """
    unscaled, factor = _unscaled(score, dot)
    if factor is None:
        return score, {"before": 1.0, "after": math.log2(math.e)}
    return unscaled, {"before": math.log2(math.e) * factor, "after": 1.0}


class _AttentionWriter(TileWriter):
    def __init__(self, kernel: Kernel, whole: Attention, dtype: DType, target: Target) -> None:
        mixing, scoring = whole.mixing, whole.scoring
        batch = [axis for axis in kernel.axes if axis not in (*mixing.rows, *mixing.columns)]
        blocking = self._blocking = blockings.choose(whole, dtype)
        tiles = index.covering(widths.vectors(mixing.rows), blocking.rows)
        tiling = for_result(blocking.tiling, kernel, mixing.total)
        super().__init__(kernel, tiling, mul(widths.vectors(batch), tiles), target)
        self.settings |= {"RESIDENT": blocking.resident, "BLOCKING": blocking}
        self.shared_bytes = blocking.shared_bytes

        number, tile = index.unravel(self.block, [widths.vectors(batch), tiles])
        self.batch = self.position("i", batch, number)
        tile = self.named("down", sub(sub(tiles, 1), tile), tiles)  # causal tiles: longest first
        self._whole, [self._key] = whole, mixing.depth
        self._queries = Span(mixing.rows, mul(tile, blocking.rows), blocking.rows)
        self._features = Span(_along(scoring.left, scoring.depth), ZERO, blocking.features)
        self._columns = Span(_along(mixing.right, mixing.columns), ZERO, blocking.columns)
        query, *self._factors = (
            build.cast(x, dtype) for x in (scoring.left, scoring.right, mixing.right)
        )
        self._conditions, score = peeled(whole.score)
        self._score, self._scales = _in_doublings(score, scoring.total)
        self.fetch(query, const(blocking.query_start), self._queries, self._features)
        self._attend(self._needed_steps())
        self.finish(kernel, mixing.total, self._queries, self._columns)

    def _extreme(self, condition: Expr, keys: Expr, least: bool) -> Expr | None:
        """The least or greatest gap of `condition` over the block's queries and a step's `keys`."""
        gap, [query, *others] = condition.args[0], self._queries.loops
        ends = {self._key: (keys, self._blocking.keys), query: self._queries[1:]}
        slopes = {var: polynomials.stride(gap, var) for var in ends}
        if others or not all(isinstance(slope, Const) for slope in slopes.values()):
            return None
        values = dict(self.batch)
        for var, (first, size) in ends.items():
            rises = polynomials.terms(slopes[var] or ZERO).get((), 0) > 0
            values[var] = add(first, (size - 1) * (rises != least))
        return substitute([gap], values)[0]

    def _needed_steps(self) -> Expr:
        """The steps up to the last key that one of the block's queries can see."""
        keys = self._key.extent
        for condition in self._conditions:
            falls = polynomials.stride(condition.args[0], self._key) is const(-1)
            if falls and (last := self._extreme(condition, ZERO, least=False)):
                keys = index.minimum(keys, add(last, 1))
        return index.maximum(index.covering(index.maximum(keys, ZERO), self._blocking.keys), ONE)

    def _attend(self, steps: Expr) -> None:
        function = self.function
        self._fetch_step(ZERO)
        query, key = self._own_scores()
        self._fill_in(_START)
        if self._blocking.holds_queries:
            function.line("arrive()")
        function.line("queries = held_queries()")
        with self.steps(steps) as step:
            function.line("arrive()")
            function.line(f"started = compare(queries, {self.value(step)})")
            self._fetch_next(step, steps)
            function.line("dots = in_pairs(awaited(started))")
            self._write_scores(step, steps, query, key)
            self._fill_in(_SOFTEN)
            function.line(f"sums = awaited(mix(sums, halved(powers), {self.value(step)}))")
        self._normalise()

    def _fill_in(self, template: str) -> None:
        self.function.lines(template.format(slack=_SLACK, **self._scales))

    def _normalise(self) -> None:
        """The factor may be any formula of the total, which must first fade to the true peak."""
        self._fill_in(_SETTLE)
        texts, rows = {PEAK: "peak", TOTAL: "row_totals(total) * fade"}, self.row(2)
        states: dict[Expr, Expr] = {x: self.tile("whole", texts[x], FLOAT32, rows) for x in texts}
        [factor] = substitute([self._whole.factor], states)
        self.expect([factor])
        self.function.line(f"sums = normalised(sums, fade * {self.operand(factor)})")

    def _fetch_next(self, step: Expr, steps: Expr) -> None:
        function, following = self.function, add(step, 1)
        if isinstance(steps, Const):
            for later in self.if_below(following, steps):
                self._fetch_step(later)
        else:  # from a `<`, LLVM would foresee the second of two steps, and spill its addresses
            name = function.assign("later", self.value(following))
            with function.block(f"if {name} != {self.value(steps)}"):
                self._fetch_step(self.bound(name, steps))

    def _fetch_step(self, step: Expr) -> None:
        blocking, (keys, values) = self._blocking, self._factors
        stage = mul(index.residue(step, const(blockings.STAGES)), blocking.stage_bytes)
        lines = Span([self._key], mul(step, blocking.keys), blocking.keys)
        self.fetch(keys, stage, lines, self._features)
        self.fetch(values, add(stage, blocking.key_bytes), lines, self._columns)
        self.function.line("commit()")

    def _own_scores(self) -> tuple[dict[Expr, Expr], Expr]:
        """The thread's two queries, and its pairs of keys within a step."""
        shape = [const(n) for n in (self.threads // WARP, 8, 4)]
        warp, line, pair = index.unravel(self.thread, shape)
        number = add(self._queries.first, mul(warp, 16), mul(self.row(2), 8), line)
        number = index.minimum(number, sub(widths.vectors(self._queries.loops), 1))
        group = index.quotient(self.row(self._blocking.keys // 4), const(2))
        key = add(mul(group, 8), mul(pair, 2), self.lane(2))
        return self.position("query", self._queries.loops, number), key

    def _write_scores(self, step: Expr, steps: Expr, query: dict[Expr, Expr], key: Expr) -> None:
        """Writes the step's scores, with masks only in the steps that need them."""
        function, dot = self.function, self._whole.scoring.total
        first, tests = mul(step, self._blocking.keys), []
        for condition in self._conditions:
            least = self._extreme(condition, first, least=True)
            tests.append(index.at_least(least, 0) if least else FALSE)
        if not index.is_multiple(self._key.extent, self._blocking.keys):
            tests.append(index.at_least(self._key.extent, add(first, self._blocking.keys)))

        def write(is_plain: bool) -> None:
            position = add(
                mul(
                    self.bound(function.assign("now", self.value(step)), steps),
                    self._blocking.keys,
                ),
                key,
            )
            values = {**self.batch, **query, self._key: position}
            [formula] = rewrite([self._score], done={dot: self.tile("dots", "dots", FLOAT32, key)})
            seen = [
                *substitute(self._conditions, values),
                index.at_least(self._key.extent, add(position, 1)),
            ]
            mask = TRUE if is_plain else build.all_of(seen)
            formula = build.apply("where", mask, substitute_where(formula, values, mask), LOWEST)
            self.expect([formula])
            function.line(f"scores = {self.value(formula)}")

        if (plain := build.all_of(tests)) is TRUE:
            write(True)
        else:
            function.either(self.value(plain), write)


def _along(factor: Expr, loops: Sequence[Var]) -> list[Var]:
    return widths.ending_in(widths.contiguous(loads(factor), loops), loops)
