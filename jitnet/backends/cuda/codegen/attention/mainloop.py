"""The schedule of a chain: a block for each tile of queries, whose weights never leave registers.

Each step compares the queries with a tile of keys, and mixes their values. The products take turns,
so the weights reuse the registers of the dots and more blocks fit. In the gradients of attention's
keys and values, its keys play the queries.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.attention import config
from jitnet.backends.cuda.codegen.gemm.shared_tiles import Span, TileWriter, for_result
from jitnet.backends.cuda.targets import WARP, Target
from jitnet.compiler.analysis.attention import BackToBackGemm, strip_masks
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import FLOAT32, DType
from jitnet.compiler.ir.expr import FALSE, ONE, TRUE, ZERO, Apply, Const, Expr, Var, const, loads
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where


class ChainWriter(TileWriter):
    """The weights are a formula of the dots. A subclass may make more of that formula's scores."""

    hidden: Expr = const(0, FLOAT32)
    """The score of a key that a query does not see."""

    def __init__(
        self, kernel: Kernel, whole: BackToBackGemm, types: Sequence[DType], target: Target
    ) -> None:
        mixing = replace(whole.pv, m=whole.queries)
        kept = [store for store in kernel.stores if store.index[0].free.isdisjoint(mixing.n)]
        kernel = replace(kernel, stores=tuple(s for s in kernel.stores if s not in kept))
        batch = [axis for axis in kernel.axes if axis not in (*mixing.m, *mixing.n)]
        blocking = self._blocking = config.choose(whole, types)
        tiles = index.ceildiv(coalescing.vectors(mixing.m), blocking.rows)
        tiling = blocking.tiling._replace(turned=(False, False, _is_turned(kernel, mixing)))
        tiling = for_result(tiling, kernel, mixing.reduction)
        super().__init__(kernel, tiling, mul(coalescing.vectors(batch), tiles), target)
        self.settings |= {"RESIDENT": blocking.resident, "BLOCKING": blocking}
        self.shared_bytes = blocking.shared_bytes

        self._whole, self._types, [self._key] = whole, types, mixing.k
        self._seen, self._formula = self.formula()
        number, tile = index.unravel(self.block, [coalescing.vectors(batch), tiles])
        self.batch = self.position("i", batch, number)
        if not self._bounds(ONE):  # under a causal mask, the longest tiles go first
            tile = sub(sub(tiles, 1), tile)
        tile = self.named("down", tile, tiles)
        self.queries = Span(mixing.m, mul(tile, blocking.rows), blocking.rows)
        self._columns = Span(_along(mixing.b, mixing.n), ZERO, blocking.columns)
        self._features = [
            Span(_along(dot.a, dot.k), ZERO, features)
            for dot, (_, features) in zip(whole.inner, blocking.dots, strict=True)
        ]
        self._all_steps = index.maximum(index.ceildiv(self._key.extent, blocking.keys), ONE)
        self._first, steps = self._needed_steps()
        self._attend(steps)
        self.end(kept)
        self.finish(kernel, mixing.reduction, self.queries, self._columns)

    def formula(self) -> tuple[list[Expr], Expr]:
        """The comparisons of indices outside which a key is hidden, and its score within them."""
        return strip_masks(self._whole.pv.a, self.hidden)

    def begin(self) -> None:
        """Writes what the first step starts from: zeros, which ptxas must not see through.

        Where it knows that some weights are zero too, 13.0 copies them from the running sums.
        """
        self.function.line("sums = no_sums() + rough_exp2(f32(-inf))")

    def weights(self) -> str:
        """Writes a step's weights from its `scores`, and gives their name."""
        return "scores"

    def end(self, kept: Sequence[Store]) -> None:
        """Writes what follows the last step, with the stores `kept` that are one a query."""
        assert not kept

    def own_query(self, which: Expr) -> tuple[Expr, Expr]:
        """One of the thread's two queries, and the thread's place among the four that share it."""
        shape = [const(n) for n in (self.threads // WARP, 8, 4)]
        warp, line, pair = index.unravel(self.thread, shape)
        return add(self.queries.first, mul(warp, 16), mul(which, 8), line), pair

    def _operation(self, expr: Apply) -> str:
        """A weight is rounded to a half, so the hardware's own power will do for it."""
        text = super()._operation(expr)
        return f"rough_{text}" if expr.op == "exp2" and expr.dtype == FLOAT32 else text

    def _bounds(self, slope: Expr) -> list[Expr]:
        """The conditions that come true as the keys go on, or with a `slope` of -1 turn false."""
        return [x for x in self._seen if polynomials.stride(x.args[0], self._key) is slope]

    def _extreme(self, condition: Expr, keys: Expr, least: bool) -> Expr | None:
        """The least or greatest gap of `condition` over the block's queries and a step's `keys`."""
        gap, [*others, query], rows = condition.args[0], self.queries.loops, self.queries.size
        if others and not index.is_multiple(query.extent, rows):
            return None
        values = {**self.batch, **self.queries.at(ZERO)[0]}
        ends = {self._key: (keys, self._blocking.keys), query: (values[query], rows)}
        for var, (first, size) in ends.items():
            if not isinstance(slope := polynomials.stride(gap, var), Const):
                return None
            values[var] = add(first, (size - 1) * ((slope.value > 0) != least))
        return substitute([gap], values)[0]

    def _needed_steps(self) -> tuple[Expr, Expr]:
        """The first step with a key that one of the block's queries sees, and how many it takes."""
        start, stop, keys = ZERO, self._key.extent, self._blocking.keys
        for condition in self._bounds(const(-1)):
            if gap := self._extreme(condition, ZERO, least=False):
                stop = index.minimum(stop, add(gap, 1))
        for condition in self._bounds(ONE):
            if gap := self._extreme(condition, const(1 - keys), least=False):
                start = index.maximum(start, sub(0, gap))
        steps = index.maximum(index.ceildiv(index.maximum(stop, ZERO), keys), ONE)
        first = index.minimum(index.floordiv(start, const(keys)), sub(steps, 1))
        first = self.named("first", first, self._all_steps)
        return first, sub(steps, first)

    def _attend(self, steps: Expr) -> None:
        function, blocking, dots = self.function, self._blocking, self._whole.inner
        for n, dot in enumerate(dots):
            start = const(blocking.query_start(n))
            self.fetch(build.cast(dot.a, self._types[n]), start, self.queries, self._features[n])
        self._fetch_step(ZERO)
        query, key = self._own_scores()
        self.begin()
        if blocking.holds_queries:
            function.line("arrive()")
        held = [function.assign("queries", f"held_queries({n})") for n in range(len(dots))]
        with self.steps(steps) as step:
            function.line("arrive()")
            texts = (f"compare({x}, {self.value(step)}, {n})" for n, x in enumerate(held))
            started = [function.assign("started", text) for text in texts]
            self._fetch_next(step, steps)
            found: dict[Expr, Expr] = {
                dot.reduction: self.tile("dots", f"in_pairs(awaited({name}))", FLOAT32, key)
                for dot, name in zip(dots, started, strict=True)
            }
            [formula] = rewrite([self._formula], done=found)
            self._write_scores(formula, self._taken(step), query, key)
            weights = f"halved({self.weights()})"
            function.line(f"sums = awaited(mix(sums, {weights}, {self.value(step)}))")

    def _taken(self, step: Expr) -> Expr:
        """Which of all steps the block's own `step` is."""
        return self.named("taken", add(self._first, step), self._all_steps)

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
        blocking, whole = self._blocking, self._whole
        stage = mul(index.mod(step, const(config.STAGES)), blocking.stage_bytes)
        lines = Span([self._key], mul(self._taken(step), blocking.keys), blocking.keys)
        factors = [dot.b for dot in whole.inner]
        factors += [whole.pv.b] * (blocking.values == len(factors))
        spans = [*self._features, self._columns]
        for n, factor in enumerate(factors):
            start = add(stage, blocking.key_start(n))
            self.fetch(build.cast(factor, self._types[n]), start, lines, spans[n])
        self.function.line("commit()")

    def _own_scores(self) -> tuple[dict[Expr, Expr], Expr]:
        """The thread's two queries, and its pairs of keys within a step."""
        number, pair = self.own_query(self.row(2))
        number = index.minimum(number, sub(coalescing.vectors(self.queries.loops), 1))
        group = index.floordiv(self.row(self._blocking.keys // 4), const(2))
        key = add(mul(group, 8), mul(pair, 2), self.lane(2))
        return self.position("query", self.queries.loops, number), key

    def _write_scores(self, formula: Expr, step: Expr, query: dict[Expr, Expr], key: Expr) -> None:
        """Writes the step's scores, with masks only in the steps that need them."""
        function, keys = self.function, self._blocking.keys
        first, tests = mul(step, keys), []
        for condition in self._seen:
            least = self._extreme(condition, first, least=True)
            tests.append(index.at_least(least, 0) if least else FALSE)
        if not index.is_multiple(self._key.extent, keys):
            tests.append(index.at_least(self._key.extent, add(first, keys)))

        def write(is_plain: bool) -> None:
            now = function.assign("now", self.value(step))
            position = add(mul(self.bound(now, self._all_steps), keys), key)
            values = {**self.batch, **query, self._key: position}
            is_real = TRUE if is_plain else index.at_least(self._key.extent, add(position, 1))
            seen = TRUE if is_plain else build.all_of([*substitute(self._seen, values), is_real])
            score = substitute_where(formula, values, is_real)
            score = build.apply("where", seen, score, self.hidden)
            self.expect([score])
            function.line(f"scores = {self.value(score)}")

        if (plain := build.all_of(tests)) is TRUE:
            write(True)
        else:
            function.if_else(self.value(plain), write)


def _is_turned(kernel: Kernel, mixing: Contraction) -> bool:
    """Whether the memory of the results runs along the queries."""
    stored = coalescing.accesses(kernel)[: len(kernel.stores)]
    return coalescing.contiguous(stored, [mixing.m[-1], *mixing.n]) in mixing.m


def _along(factor: Expr, loops: Sequence[Var]) -> list[Var]:
    return coalescing.ending_in(coalescing.contiguous(loads(factor), loops), loops)
