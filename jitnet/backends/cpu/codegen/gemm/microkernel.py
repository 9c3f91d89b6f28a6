"""Emits the K loops of a CPU GEMM, which update a register tile of accumulators."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType

from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.gemm import dots, tilings
from jitnet.compiler.analysis.contraction import operands_of
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import INT32
from jitnet.compiler.ir.expr import Apply, Const, Expr, Reduce, Var, const, serials
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute


class MicroKernel(CpuEmitter):
    """An emitter whose reductions are those of one GEMM."""

    chunks = tilings.CHUNKS
    accumulators = 1
    """The number of split accumulators per output."""
    unroll = 0
    """The most steps of the innermost loops that are unrolled."""
    has_blocks = False
    """Whether the integer sum is inside a loop over blocks."""
    dot: str | None = None
    """The intrinsic for one step of the innermost sum, if its operands are packed words."""
    each_step = ""
    """An extra statement for the innermost loop."""
    guards: Mapping[Var, Expr] = MappingProxyType({})
    """For a K loop, a condition without which it adds nothing to a row."""

    def _pending(self, expr: Expr) -> Iterable[Expr]:
        return () if self._is_corrected_sum(expr) else super()._pending(expr)

    def _is_corrected_sum(self, expr: Expr) -> bool:
        is_sum = self.has_blocks and isinstance(expr, Apply) and expr.op == "add"
        return is_sum and isinstance(expr.args[0], Reduce) and expr.args[0].dtype == INT32

    def _emit(self, expr: Expr) -> str:
        """A block's accumulators start from its zero point's correction, which saves adding it."""
        if not self._is_corrected_sum(expr):
            return super()._emit(expr)
        function, (reduction, start) = self.function, expr.args
        lanes = function.lanes(reduction.free)
        assert isinstance(reduction, Reduce) and lanes
        first = self._broadcast(self.value(start), function.rows(expr.free), lanes.width)
        acc = function.assign("acc", self._swapped(reduction, first))
        self._accumulate({reduction: acc}, reduction.over, 1, {})
        return self._swapped(reduction, acc)

    def _swapped(self, reduction: Reduce, acc: str) -> str:
        """Converts accumulators to or from the layout of a matrix instruction, if one is used."""
        is_matrix = self.dot in dots.MATRIX_FORMS.values() and self._is_innermost(reduction)
        return self.function.assign("v", f"swap_blocks({acc})") if is_matrix else acc

    def _reduce(self, reduction: Reduce, own: int = 1) -> str:
        return self._swapped(reduction, self._in_split_accumulators(reduction, own))

    def _in_split_accumulators(self, reduction: Reduce, own: int) -> str:
        function, count, (var, *inner) = self.function, self.accumulators, reduction.over
        is_short = isinstance(var.extent, Const) and var.extent.value < self.chunks[1]
        if count == 1 or inner or not (is_short and index.is_multiple(var.extent, count)):
            return super()._reduce(reduction, own)
        accs = [function.assign("acc", self._identity(reduction, 1)) for _ in range(count)]
        step = Var(next(serials), index.floordiv(var.extent, const(count)))
        with self.over(step, "k"):
            for n, acc in enumerate(accs):
                self._step_at(reduction, {var: add(mul(step, count), n)}, acc)
        return function.assign("acc", " + ".join(accs))

    def _accumulate(
        self, accs: dict[Reduce, str], over: Sequence[Var], width: int, zeros: dict[Reduce, str]
    ) -> None:
        guard = self.guards.get(over[0])
        header = guard and f"if maximum_lanes({self.value(guard)})"
        with self.function.block(header) if header else nullcontext():
            self._accumulate_or_unroll(accs, over, width, zeros)

    def _accumulate_or_unroll(
        self, accs: dict[Reduce, str], over: Sequence[Var], width: int, zeros: dict[Reduce, str]
    ) -> None:
        [(reduction, acc)] = accs.items()
        is_static = all(isinstance(var.extent, Const) for var in over)
        if not (self._is_innermost(reduction) and is_static and trip_count(over) <= self.unroll):
            return super()._accumulate(accs, over, width, zeros)
        for steps in itertools.product(*(range(trip_count([var])) for var in over)):
            self._step_at(reduction, dict(zip(over, map(const, steps), strict=True)), acc)

    def _is_innermost(self, reduction: Reduce) -> bool:
        return not self.has_blocks or reduction.dtype == INT32

    def _step_at(self, reduction: Reduce, values: dict[Expr, Expr], acc: str) -> None:
        self.expect(term := substitute([reduction.body], values))
        self._step(Reduce(reduction.op, reduction.over, *term), acc)

    def _step(self, reduction: Reduce, acc: str) -> None:
        if self.dot and self._is_innermost(reduction):
            terms = operands_of("add", reduction.body)
            operands = ", ".join(self.value(word) for term in terms for word in term.args)
            self.function.line(f"{acc} = {self.dot}({operands}, {acc})")
        else:
            super()._step(reduction, acc)
        if self._is_innermost(reduction):
            self.function.lines(self.each_step)
