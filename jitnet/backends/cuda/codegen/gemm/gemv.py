"""The GEMV schedule, for a few rows times constant weights, which is bound by reading those.

A group of threads shares K, for several columns at once, so that each element of A that is loaded
serves them all. No kernel writes constants, so the first are loaded before the wait for the
previous kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from jitnet.backends.codegen.accesses import combine_text
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm.bit_fields import unrounded, without_conversion
from jitnet.backends.cuda.codegen.gemm.config import select_atom
from jitnet.backends.cuda.codegen.gemm.operands import GemmOperand, prepacked
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileRange
from jitnet.backends.cuda.targets import VECTOR, WARP, Target
from jitnet.compiler.analysis.contraction import Contraction, Gemvs, operands_of
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import (
    ZERO,
    Const,
    Expr,
    Fold,
    Load,
    Reduce,
    Var,
    const,
    loads,
    serials,
    walk,
)
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_MAX_ROWS, _MAX_ENCODED_ROWS = 4, 8  # with more, the FMAs take longer than the weights do
_MAX_K = 64  # times N; a longer sum needs split-K to fill the GPU
_BLOCK, _LARGEST_GROUP = 128, 256
_IN_FLIGHT = 8  # vectors of weights that a thread loads at once
_ROW_LANES = 8  # which divide K
_MAX_SUMS = 16  # that a thread accumulates
_ONE = const(1, FLOAT32)

_Pairs: TypeAlias = list[list[Expr]]
"""The elements of A and B in each step of a run."""


def suits(kernel: Kernel, gemm: Contraction) -> bool:
    """Whether `gemm` has so few rows that tiles would be mostly empty."""
    if not (gemm.is_prepacked and gemm.reduction.dtype == FLOAT32) or gemm.blocks:
        return False
    is_static = all(isinstance(var.extent, Const) for var in gemm.m)
    m, n, k = map(trip_count, (gemm.m, gemm.n, gemm.k))
    is_few = is_static and m <= (_MAX_ENCODED_ROWS if gemm.is_encoded else _MAX_ROWS)
    is_plain = not gemm.batch(kernel.axes) and k % 8 == 0
    return is_few and is_plain and min(n, k) >= OPTIONS.min_gemv_length and k <= _MAX_K * n


class _Operands(NamedTuple):
    """K is cut into the `runs` that the threads share. A run has a few steps of a vector each."""

    pairs: _Pairs
    runs: Var
    lane: Var
    weights: GemmOperand | None = None
    """B, unless it is encoded."""


class GemvEmitter(CudaEmitter):
    """What the GEMV schedules share. They take one GEMV that `suits`, or several with one A."""

    _gemvs: Gemvs
    _group: int
    """The number of threads that share K."""
    _rank: Expr
    _kernel: Kernel
    _results: list[dict[Expr, Expr]]
    """Where the thread stores, if it does at all."""

    def _prologue(self, operands: Sequence[Expr], target: Target) -> None:
        """Loads the constants in `operands`, waits for earlier kernels, and reduces A's row.

        The epilogue's loads come early too. Later they would queue behind the next GEMV's weights.
        """
        parts = walk(self._kernel.roots, lambda x: () if isinstance(x, Reduce | Fold) else x.args)
        direct = [x for x in parts if isinstance(x, Load) and not any(y.reads for y in x.args)]
        last = [load for values in self._results for load in substitute(direct, values)]
        bound = (x for x in loads(*operands, *last) if self.function.is_bound(x.free))
        self._load_now([x for x in bound if all(y.source.constant for y in loads(x))])
        if target.has_pdl:
            self.own_parameters = "thread", "block", "waits"
            self.function.lines("pdl_wait(waits)\npdl_trigger()")
        self._load_now(last)
        for statistic in self._gemvs.statistics:
            self._reduce_row(statistic)

    def _load_now(self, found: Sequence[Expr]) -> None:
        self.expect([*found, *found])  # two uses force each into a variable
        for load in found:
            self.value(load)

    def _reduce_row(self, statistic: Reduce) -> None:
        """Emits a reduction over A's row, which the threads of a group share."""
        function, [var], op = self.function, statistic.over, statistic.op
        vectors, lane = trip_count([var]) // _ROW_LANES, self.lane(_ROW_LANES)
        start = self.value(const(identity(op, FLOAT32), FLOAT32))
        acc = function.assign("stat", f"tile({start}, 1, {_ROW_LANES})")
        for step in range(0, vectors, self._group):
            number, last = add(self._rank, step), const(vectors - 1)
            at = add(mul(index.minimum(number, last), _ROW_LANES), lane)
            self.expect(terms := substitute([statistic.body], {var: at}))
            with self.only_if(index.at_least(last, number)):
                function.line(f"{acc} = {combine_text(op, acc, self.value(*terms), FLOAT32)}")
        total = function.assign("stat", f"group_{op}({op}_lanes({acc}), {self._group}, 1)")
        function.blocks[-1].values[statistic] = total

    def _store(self, totals: Sequence[Sequence[str]]) -> None:
        """Emits the epilogue, given the variable that holds each GEMV's sum for each result."""
        kernel, sums = self._kernel, [gemm.reduction for gemm in self._gemvs.gemms]
        for values, names in zip(self._results, totals, strict=True):
            tiles = (self.tile(None, name, FLOAT32, ZERO) for name in names)
            roots = rewrite(kernel.roots, done=dict[Expr, Expr](zip(sums, tiles, strict=True)))
            self.store_all(kernel.with_roots(roots).stores, values)


class FmaGemvEmitter(GemvEmitter):
    """Multiplies in float32."""

    def __init__(self, kernel: Kernel, gemvs: Gemvs, target: Target) -> None:
        gemm, count, self._gemvs, self._kernel = gemvs.gemms[0], len(gemvs.gemms), gemvs, kernel
        is_encoded = gemm.is_encoded and len(gemm.k) in (2, 3) and trip_count(gemm.k[-1:]) in (4, 8)
        self._operands = [
            _encoded(x) if is_encoded else _plain(kernel, x, target, serial=-n)
            for n, x in enumerate(gemvs.gemms, 1)
        ]
        self._runs = trip_count([self._operands[0].runs])
        rows, length = trip_count(gemm.m), trip_count(gemm.n)
        sums = floor_power_of_two(min(_IN_FLIGHT // (1 if is_encoded else 2), _MAX_SUMS // rows))
        columns, at_once = sums // count, _IN_FLIGHT // sums
        self._group = size = min(
            max(floor_power_of_two(self._runs // at_once), WARP), _LARGEST_GROUP
        )
        together = max(_BLOCK // size, 1)
        super().__init__(kernel, size * together, const(-(-length // (columns * together))))
        self.shared_bytes = self.threads * FLOAT32.itemsize * (size > WARP)
        for weights in filter(None, (x.weights for x in self._operands)):
            weights.bind(self)
        slot, self._rank = index.unravel(self.thread, [const(together), const(size)])
        first = mul(add(mul(self.block, together), slot), columns)
        column = index.minimum(add(first, self.row(columns)), const(length - 1))
        self._columns = self.position("j", gemm.n, column)
        self._lane = self.lane(lanes := trip_count([self._operands[0].lane]))
        zeros = f"tile(f32(0.0), {columns}, {lanes})"
        self._rows = [self.position("i", gemm.m, const(n)) for n in range(rows)]
        self._accs = [[self.function.assign("acc", zeros) for _ in self._rows] for _ in gemvs.gemms]
        own = self.position("j", gemm.n, index.minimum(add(first, self._rank), const(length - 1)))
        self._results = [own | row for row in self._rows]
        self._mainloop(at_once, target)
        self._epilogue(index.minimum(const(columns), add(length, mul(first, -1))))

    def _mainloop(self, at_once: int, target: Target) -> None:
        count = -(-self._runs // self._group)
        early = [self._run(const(n)) for n in range(min(at_once, count))]
        self._prologue([x for _, own in early for pairs in own for y in pairs for x in y], target)
        for run in early:
            self._add_run(*run)
        if count > at_once:
            with self.steps(const(count - at_once)) as step:
                self._add_run(*self._run(add(step, at_once)))

    def _run(self, step: Expr) -> tuple[Expr, list[_Pairs]]:
        """Whether the thread has a run in this step, and its operands. The last run repeats."""
        number, last = add(mul(step, self._group), self._rank), const(self._runs - 1)
        run = self.named("run", index.minimum(number, last), const(self._runs))
        found = [
            [substitute(pair, {**self._columns, runs: run, lane: self._lane}) for pair in pairs]
            for pairs, runs, lane, _ in self._operands
        ]
        return index.at_least(last, number), found

    def _add_run(self, exists: Expr, operands: list[_Pairs]) -> None:
        dots = [
            (acc, [substitute(pair, row) for pair in terms], scale)
            for accs, pairs in zip(self._accs, operands, strict=True)
            for scale, terms in self._by_scale(pairs).items()
            for acc, row in zip(accs, self._rows, strict=True)
        ]
        with self.only_if(exists):
            self.expect([x for _, pairs, _ in dots for pair in pairs for x in pair])
            for dot in dots:
                self._add_dot(*dot)

    def _by_scale(self, pairs: _Pairs) -> dict[Expr, _Pairs]:
        """Moves a scale that several steps share out of their sum."""
        by_scale = defaultdict[Expr, _Pairs](list)
        for a, b in pairs:
            factors = operands_of("mul", rewrite([b], without_conversion)[0]) if pairs[1:] else [b]
            own = [x for x in factors if self._lane in x.free] or factors
            scale = build.combine("mul", [x for x in factors if x not in own] or [_ONE])
            by_scale[scale].append([a, build.combine("mul", own)])
        return by_scale

    def _add_dot(self, acc: str, pairs: _Pairs, scale: Expr) -> None:
        function, total = self.function, acc
        if scale is not _ONE:
            total = function.assign("part", " * ".join(map(self.operand, pairs[0])))
        for a, b in pairs[scale is not _ONE :]:
            function.line(f"{total} = fma({self.value(a)}, {self.value(b)}, {total})")
        if scale is not _ONE:
            function.line(f"{acc} = fma({total}, {self.value(scale)}, {acc})")

    def _epilogue(self, columns: Expr) -> None:
        """Adds up the group's sums. Each of its first threads then stores a column."""
        function, size = self.function, self._group
        sums = [
            [function.assign("total", f"reduce_scatter({x}, {size})") for x in accs]
            for accs in zip(*self._accs, strict=True)
        ]
        self.exit_unless_below(self._rank, columns)
        self._store(sums)


def _plain(kernel: Kernel, gemm: Contraction, target: Target, serial: int) -> _Operands:
    """Prepacks B as for any other GEMM, so that a plan for many rows shares it."""
    dtype = select_atom(kernel, gemm, target)[1]
    b = GemmOperand(build.cast(gemm.b, dtype), gemm.n, gemm.k, False)
    weights = prepacked(b, kernel.counters, serial)
    lanes = VECTOR // dtype.itemsize
    runs, lane = (Var(next(serials), const(n)) for n in (trip_count(gemm.k) // lanes, lanes))
    values = TileRange(gemm.k, ZERO, 0).at(mul(runs, lanes), lane, lanes)[0]
    values[weights.k[0]] = add(mul(runs, lanes), lane)
    pair = substitute([build.cast(gemm.a, dtype), weights.value], values)
    return _Operands([[build.cast(x, FLOAT32) for x in pair]], runs, lane, weights)


def _encoded(gemm: Contraction) -> _Operands:
    """For the loops that `pack_leaves` has made. A weight is not rounded to 16 bits, since no
    tensor core needs that here."""
    runs, *fields, lane = gemm.k
    b = unrounded(gemm.b)
    steps: Sequence[dict[Expr, Expr]] = [
        {field: const(n)} for field in fields for n in range(trip_count([field]))
    ]
    return _Operands([substitute([gemm.a, b], step) for step in steps or [{}]], runs, lane)
