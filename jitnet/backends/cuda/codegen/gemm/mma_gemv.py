"""The GEMV schedule for weights that are bit fields with 16-bit scales, on tensor cores.

The roles are swapped: 16 columns of weights are the MMA's A, and up to eight rows of activations
are its B. A block's warps share K. A thread decodes its weights in pairs, straight into a fragment.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda.codegen.gemm.bit_fields import FieldPair, field_pairs
from jitnet.backends.cuda.codegen.gemm.config import select_atom
from jitnet.backends.cuda.codegen.gemm.gemv import GemvEmitter
from jitnet.backends.cuda.targets import WARP, Target
from jitnet.compiler.analysis.contraction import Gemvs
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import FLOAT32, is_half
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

WORDS = 4
"""The words of a run, which is a thread's one load from a column."""

_COLUMNS, _QUADS, _QUAD = 16, 8, 4
_STEPS = 2  # runs of each column that a thread loads at once
_MAX_WARPS = 32
_PITCH = 20  # between rows of partial sums, against bank conflicts


def schedule(kernel: Kernel, gemvs: Gemvs, target: Target) -> GemvEmitter | None:
    """Emits the kernel, or returns None unless each B is such bit fields."""
    found = []
    for gemm in gemvs.gemms:
        dtype = select_atom(kernel, gemm, target)[1]
        is_packed = gemm.is_encoded and len(gemm.k) == 3 and trip_count(gemm.k[-1:]) == WORDS
        if not (is_packed and is_half(dtype) and (pairs := field_pairs(gemm, dtype))):
            return None
        found.append(pairs)
    return _MmaGemvEmitter(kernel, gemvs, found, target)


class _Iteration(NamedTuple):
    """A thread's operands for `_STEPS` runs."""

    vectors: list[list[Expr]]
    """The two parts of A that each MMA takes, or that this thread computes for eight of them."""
    weights: list[Sequence[FieldPair]]
    """For each MMA, those of each GEMV."""


class _MmaGemvEmitter(GemvEmitter):
    def __init__(
        self, kernel: Kernel, gemvs: Gemvs, pairs: list[list[FieldPair]], target: Target
    ) -> None:
        gemm, self._gemvs, self._kernel, self._pairs = gemvs.gemms[0], gemvs, kernel, pairs
        self._runs, self._rows, length = map(trip_count, (gemm.k[:1], gemm.m, gemm.n))
        needed = -(-self._runs // (_STEPS * _QUAD))
        warps = min(max(needed, self._rows * _COLUMNS // WARP + 1), _MAX_WARPS // len(pairs))
        self._warps = warps = floor_power_of_two(2 * warps - 1)
        super().__init__(kernel, warps * WARP, const(-(-length // _COLUMNS)))
        self._group, self._rank = self.threads, self.thread
        places = index.unravel(self.thread, [const(n) for n in (warps, _QUADS, _QUAD)])
        self._warp, self._quad, self._place = places
        self._own_columns = add(mul(self.row(2), _QUADS), self._quad)
        self._values = self._element(self._quad, self._own_columns)
        self._result = index.unravel(self.thread, [const(2 * warps), const(_COLUMNS)])
        self._results = [self._element(*self._result)]
        self._values |= dict.fromkeys((x.k[-1] for x in gemvs.gemms), self.lane(WORDS))
        self._accs = [self.function.assign("acc", "tile(f32(0.0), 2, 2)") for _ in pairs]
        first = self._iteration(self._warp)
        weights = (y for own in first.weights for x in own for y in (x.word, x.zero, x.scale))
        self._prologue([*weights, *(a for parts in first.vectors for a in parts)], target)
        self._multiply(first)
        if needed > warps:
            with self.steps(const(-(-needed // warps) - 1)) as step:
                number = add(mul(add(step, 1), warps), self._warp)
                with self.only_if(index.at_least(const(needed - 1), number)):
                    self._multiply(self._iteration(number))
        self._epilogue()

    def _element(self, row: Expr, column: Expr) -> dict[Expr, Expr]:
        """The values of M and N at a place in the block's tile. The last ones repeat."""
        gemm, column = self._gemvs.gemms[0], add(mul(self.block, _COLUMNS), column)
        values = self.position("j", gemm.n, index.minimum(column, const(trip_count(gemm.n) - 1)))
        return values | self.position("i", gemm.m, index.minimum(row, const(self._rows - 1)))

    def _at(self, roots: Sequence[Expr], step: Expr, field: Expr) -> list[Expr]:
        """`roots` at the thread's run. A whole warp takes part in an MMA, so past the end the last
        run repeats, and the last root is zero."""
        number, last = add(mul(step, _QUAD), self._place), const(self._runs - 1)
        values = dict(self._values)
        for gemm in self._gemvs.gemms:
            values |= {gemm.k[0]: index.minimum(number, last), gemm.k[1]: field}
        *others, masked = substitute(roots, values)
        zero = const(0, masked.dtype)
        return [*others, build.apply("where", index.at_least(last, number), masked, zero)]

    def _iteration(self, number: Expr) -> _Iteration:
        """With a single row, all quads need the same A, so each computes an eighth of it."""
        count, dtype = len(self._pairs[0]), self._pairs[0][0].scale.dtype
        a, mmas = build.cast(self._gemvs.gemms[0].a, dtype), range(_STEPS * count)

        def place(mma: Expr) -> tuple[Expr, Expr]:
            step, field = index.unravel(mma, [const(_STEPS), const(count)])
            return add(mul(number, _STEPS), step), field

        def weights(pair: FieldPair, mma: int) -> FieldPair:
            word, zero, scale = self._at([pair.word, pair.zero, pair.scale], *place(const(mma)))
            return pair._replace(word=word, zero=zero, scale=scale)

        is_shared = self._rows == 1
        own = [add(n, self._quad) for n in mmas[::_QUADS]] if is_shared else map(const, mmas)
        return _Iteration(
            [
                [self._at([a], step, add(field, half))[0] for half in (0, count)]
                for step, field in map(place, own)
            ],
            [[weights(pairs[n % count], n) for pairs in self._pairs] for n in mmas],
        )

    def _multiply(self, operands: _Iteration) -> None:
        function, (vectors, weights) = self.function, operands
        self.expect([a for parts in vectors for a in parts])
        self.expect([y for own in weights for x in own for y in (x.word, x.zero, x.scale)])
        names = [
            function.assign("a", f"interleave({', '.join(map(self.value, x))})") for x in vectors
        ]
        for n, own in enumerate(weights):
            if len(names) < len(weights):
                a = function.assign("a", f"from_quad({names[n // _QUADS]}, {n % _QUADS})")
            else:
                a = names[n]
            for acc, (word, shift, mask, zero, scale) in zip(self._accs, own, strict=True):
                args = self.value(word), shift, mask, self.value(zero), self.value(scale)
                b = f"dequantize({', '.join(map(str, args))})"
                function.line(f"{acc} = mma_fragments({acc}, {b}, {a})")

    def _epilogue(self) -> None:
        """Adds up the warps' sums through shared memory. A thread then stores one element."""
        function, gemm, rows = self.function, self._gemvs.gemms[0], self._rows
        shape = [const(n) for n in (len(self._accs), self._warps, rows + rows % 2, _PITCH)]
        self.shared_bytes = max(estimate(*shape), self.threads) * FLOAT32.itemsize

        def slot(*position: Expr) -> str:
            return self.value(index.offset(position, index.strides(shape)))

        first, lane = mul(self._place, 2), self.lane(2)
        with self.only_if(index.at_least(const(rows - 1), first)):
            for n, acc in enumerate(self._accs):
                at = slot(const(n), self._warp, add(first, lane), self._own_columns)
                function.line(f"stage({at}, {acc})")
        function.line("barrier()")
        self.exit_unless_below(self.thread, const(rows * _COLUMNS))
        row, own = self._result
        self.exit_unless_below(add(mul(self.block, _COLUMNS), own), const(trip_count(gemm.n)))
        warp = self.row(self._warps)
        parts = (slot(const(n), warp, row, own) for n in range(len(self._accs)))
        self._store([[function.assign("total", f"add_rows(unstage({x}, f32(0)))") for x in parts]])
