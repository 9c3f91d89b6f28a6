"""The mainloop of a back-to-back GEMM: one block per tile of queries, with P kept in registers.

Each step computes S = QK^T for a tile of keys, P from S, and then O += PV. The two GEMMs do not
overlap, so P reuses the registers of S and occupancy is higher. In the kernels for dK and dV,
attention's keys take the role of the queries.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.backends.codegen.source import Infix
from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.attention.config import STAGES, FlashConfig
from jitnet.backends.cuda.codegen.attention.select import operand_types
from jitnet.backends.cuda.codegen.attention.skipping import KeyTiles, bounds_from
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileEmitter, TileRange, for_epilogue
from jitnet.backends.cuda.targets import WARP, Target
from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.masks import strip_masks
from jitnet.compiler.ir.dtypes import BOOL, FLOAT32
from jitnet.compiler.ir.expr import TRUE, ZERO, Apply, Const, Expr, Var, const, loads
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.mixed_precision import by_reciprocal
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where


class MainloopEmitter(TileEmitter):
    """Emits a kernel whose P is a pointwise formula of S. A subclass adds the softmax."""

    masked: Expr = const(0, FLOAT32)
    """The score of a masked key."""

    def __init__(
        self, kernel: Kernel, match: BackToBackGemm, config: FlashConfig, target: Target
    ) -> None:
        pv = replace(match.pv, m=match.queries)
        statistics = [store for store in kernel.stores if store.index[0].free.isdisjoint(pv.n)]
        kernel = replace(kernel, stores=tuple(s for s in kernel.stores if s not in statistics))
        batch = [axis for axis in kernel.axes if axis not in (*pv.m, *pv.n)]
        self._config, types = config, operand_types(match, kernel.precision)
        tiles = index.ceildiv(coalescing.vectors(pv.m), config.block_m)
        tiling = config.tiling._replace(transposed=(False, False, _is_transposed(kernel, pv)))
        tiling = for_epilogue(tiling, kernel, pv.reduction)
        super().__init__(kernel, tiling, mul(coalescing.vectors(batch), tiles), target)
        self.settings |= {"OCCUPANCY": config.occupancy(target), "FLASH_CONFIG": config}
        self.shared_bytes = config.shared_bytes

        self._match, self._types, [self._key] = match, types, pv.k
        self._unmasked, formula = self.formula()
        [self._formula] = rewrite([formula], by_reciprocal)
        number, tile = index.unravel(self.block, [coalescing.vectors(batch), tiles])
        self.batch = self.position("i", batch, number)
        if not bounds_from(
            1, self._unmasked, self._key
        ):  # under a causal mask, the longest tiles go first
            tile = sub(sub(tiles, 1), tile)
        tile = self.named("tile_m", tile, tiles)
        self.queries = TileRange(pv.m, mul(tile, config.block_m), config.block_m)
        self._v_range = TileRange(_along(pv.b, pv.n), ZERO, config.v_dim)
        self._d_ranges = [
            TileRange(_along(qk.a, qk.k), ZERO, head_dim)
            for qk, (_, head_dim) in zip(match.inner, config.qk, strict=True)
        ]
        self._tiles = KeyTiles(self, self._unmasked, self.queries, self._key, config.block_n)
        self._mainloop(self._tiles.count)
        self.finalize(statistics)
        self.epilogue(kernel, pv.reduction, self.queries, self._v_range)

    def formula(self) -> tuple[list[Expr], Expr]:
        """Returns the conditions that hold for an unmasked key, and its score."""
        return strip_masks(self._match.pv.a, self.masked)

    def prologue(self) -> None:
        """Zeroes the accumulators, in a way that ptxas cannot constant-fold.

        Where ptxas 13.0 knows that part of P is zero too, it copies that from the accumulators.
        """
        self.function.line("acc = zero_acc() + approx_exp2(f32(-inf))")

    def weights(self, values: dict[Expr, Expr]) -> str:
        """Emits P from the step's `scores`, which lie at `values`, and returns its name."""
        return "scores"

    def finalize(self, statistics: Sequence[Store]) -> None:
        """Emits what follows the mainloop, with the per-query stores `statistics`."""
        assert not statistics

    def own_query(self, which: Expr) -> tuple[Expr, Expr]:
        """Returns one of the thread's queries, and its rank in the quad that shares it."""
        shape = [const(n) for n in (self.threads // WARP, 8, 4)]
        warp, line, pair = index.unravel(self.thread, shape)
        own = add(mul(warp, self._config.own_queries), which)
        return add(self.queries.first, mul(own, 8), line), pair

    def _operation(self, expr: Apply) -> str:
        """`ex2.approx` is within 2 ulp, and a subnormal P would add nothing. Where P is rounded to
        16 bits, a fast tanh is exact enough too."""
        if expr.op == "tanh" and expr.dtype == FLOAT32 and self._config.dtype != "f32":
            return Infix(f"tanh_activation({self._emitted(expr.args[0])}) - 1.0")
        text = super()._operation(expr)
        return f"approx_{text}" if expr.op == "exp2" and expr.dtype == FLOAT32 else text

    def _mainloop(self, steps: Expr) -> None:
        function, config, gemms = self.function, self._config, self._match.inner
        for n, qk in enumerate(gemms):
            operand = build.cast(qk.a, self._types[n])
            self.load_tile(operand, const(config.q_offset(n)), self.queries, self._d_ranges[n])
        self._load_stage(ZERO)
        query, key = self._own_scores()
        self.prologue()
        held = [""] * len(gemms)
        if config.q_in_registers:
            function.line("cp_async_wait()")
            held = [f", {function.assign('queries', f'load_q({n})')}" for n in range(len(gemms))]
        with self.steps(steps) as step:
            function.line("cp_async_wait()")
            products = [f"qk_mma({n}, {self.value(step)}{q})" for n, q in enumerate(held)]
            if config.atom == "wgmma":  # it is asynchronous, so the loads overlap it
                products = [function.assign("started", text) for text in products]
            tile = self._tiles.current(step)
            self._load_next(step, steps)
            found: dict[Expr, Expr] = {
                qk.reduction: self.tile("s", f"in_pairs({self._finished(text)})", FLOAT32, key)
                for qk, text in zip(gemms, products, strict=True)
            }
            [formula] = rewrite([self._formula], done=found)
            self._emit_scores(formula, tile, query, key)
            values = {**self.batch, **query, self._key: add(mul(tile, config.block_n), key)}
            product = f"pv_mma(acc, {self.weights(values)}, {self.value(step)})"
            function.line(f"acc = {self._finished(product)}")

    def _finished(self, product: str) -> str:
        return f"wait_acc({product})" if self._config.atom == "wgmma" else product

    def _load_next(self, step: Expr, steps: Expr) -> None:
        function, following = self.function, add(step, 1)
        if isinstance(steps, Const):
            for later in self.if_below(following, steps):
                self._load_stage(later)
        else:  # given a `<`, LLVM would peel the second of two steps, and spill its addresses
            name = function.assign("later", self.value(following))
            with function.block(f"if {name} != {self.value(steps)}"):
                self._load_stage(self.bound(name, steps))

    def _load_stage(self, step: Expr) -> None:
        config, match = self._config, self._match
        stage = mul(index.mod(step, const(STAGES)), config.stage_bytes)
        first = mul(self._tiles.advance(step), config.block_n)
        lines = TileRange([self._key], first, config.block_n)
        operands = [qk.b for qk in match.inner]
        operands += [match.pv.b] * (config.v_index == len(operands))
        ranges = [*self._d_ranges, self._v_range]
        for n, operand in enumerate(operands):
            start = add(stage, config.k_offset(n))
            self.load_tile(build.cast(operand, self._types[n]), start, lines, ranges[n])
        self.function.line("cp_async_commit()")

    def _own_scores(self) -> tuple[dict[Expr, Expr], Expr]:
        """The thread's queries, and its pairs of keys within a step."""
        count = self._config.own_queries
        number, pair = self.own_query(self.row(count))
        number = index.minimum(number, sub(coalescing.vectors(self.queries.loops), 1))
        group = index.floordiv(self.row(self._config.own_scores // 2), const(count))
        key = add(mul(group, 8), mul(pair, 2), self.lane(2))
        return self.position("query", self.queries.loops, number), key

    def _emit_scores(self, formula: Expr, step: Expr, query: dict[Expr, Expr], key: Expr) -> None:
        """Emits the step's scores, applying masks only in the steps that need them."""
        function, keys = self.function, self._config.block_n

        def write(is_plain: bool) -> None:
            now = self.bound(function.assign("now", self.value(step)), self._tiles.total)
            position = add(mul(now, keys), key)
            values = {**self.batch, **query, self._key: position}
            is_real = TRUE if is_plain else index.at_least(self._key.extent, add(position, 1))
            masks = (
                [] if is_plain else [self._mask(x, values, now, is_real) for x in self._unmasked]
            )
            unmasked = build.all_of([*masks, is_real])
            score = substitute_where(formula, values, is_real)
            score = build.apply("where", unmasked, score, self.masked)
            self.expect([score])
            function.line(f"scores = {self.value(score)}")

        if (plain := self._tiles.is_unmasked(step)) is TRUE:
            write(True)
        else:
            function.if_else(self.value(plain), write)

    def _mask(self, condition: Expr, values: dict[Expr, Expr], step: Expr, is_real: Expr) -> Expr:
        """`condition` at the thread's scores. A bound on the keys has a faster form."""
        if not any(bounds_from(side, [condition], self._key) for side in (1, -1)):
            return substitute_where(condition, values, is_real if condition.reads else TRUE)
        stride = polynomials.stride(gap := condition.args[0], self._key)
        assert stride is not None
        first = add(mul(step, self._config.block_n), mul(self.own_query(ZERO)[1], 2))
        [gap] = substitute([gap], values | {self._key: first})
        text = f"key_mask({self.value(gap)}, {self.value(stride)})"
        return self.tile("seen", text, BOOL, values[self._key])


def _is_transposed(kernel: Kernel, pv: Contraction) -> bool:
    """Whether the output has unit stride along the queries."""
    stored = coalescing.accesses(kernel)[: len(kernel.stores)]
    return coalescing.contiguous(stored, [pv.m[-1], *pv.n]) in pv.m


def _along(operand: Expr, loops: Sequence[Var]) -> list[Var]:
    return coalescing.ending_in(coalescing.contiguous(loads(operand), loops), loops)
