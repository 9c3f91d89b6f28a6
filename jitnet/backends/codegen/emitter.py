"""Writing the inner loops of a kernel: reductions and folds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from jitnet.backends.codegen.accesses import Accesses, combine_text
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    Apply,
    Const,
    Expr,
    Fold,
    FoldResult,
    Reduce,
    Var,
    const,
    serials,
    walk,
)
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

_WORTH_A_PART = 128  # steps of a float sum that get a total of their own, at next to no cost
_UNKNOWN = 1 << 20  # steps that a symbolic loop counts as


class Emitter(Accesses):
    """Writes any expression of a kernel."""

    chunks = _WORTH_A_PART, 2 * _WORTH_A_PART
    """The steps in a chunk of a float sum, and the length from which one goes by chunks."""
    multiply_add = "fma"
    """The function that takes one step of a sum of products."""

    def bound(self, text: str, extent: Expr, rows: int = 1) -> Expr:
        """A new variable of the innermost block."""
        var, block = Var(next(serials), extent), self.function.blocks[-1]
        block.bound.add(var)
        block.values[var], block.rows[var] = text, rows
        return var

    def hoist(self, roots: Sequence[Expr]) -> None:
        """Writes those inner loops of `roots` that need no more variables than are bound."""
        bound = {var for block in self.function.blocks for var in (*block.bound, *block.values)}
        for expr in walk(
            roots, lambda e: e.args if e.reads and self.function.find(e) is None else ()
        ):
            if isinstance(expr, Reduce | FoldResult) and expr.free <= bound:
                self.value(expr)

    def _emit(self, expr: Expr) -> str:
        match expr:
            case Reduce():
                return self._reduce(expr)
            case FoldResult(fold, position):
                return (self.function.find(fold) or self._fold(fold)).split()[position]
        return super()._emit(expr)

    def _broadcast(self, text: str, rows: int, width: int) -> str:
        return text if rows == width == 1 else f"tile({text}, {rows}, {width})"

    def _reduce(self, total: Reduce, own: int = 1) -> str:
        """The text for `total`, whose innermost loop takes `own` lanes."""
        zero = self._identity(total, own)
        result = self.function.assign("acc", zero)
        self._accumulate(total, total.over, own, result, zero)
        return result if own == 1 else self.function.assign("v", f"{total.op}_lanes({result})")

    def _identity(self, total: Reduce, own: int) -> str:
        """The text for what `total` starts from."""
        outer, rows = self.function.lanes(total.free), self.function.rows(total.free)
        zero = self.value(const(identity(total.op, total.dtype), total.dtype))
        return self._broadcast(zero, rows, outer.width if outer else own)

    def _accumulate(
        self, total: Reduce, over: Sequence[Var], width: int, into: str, zero: str
    ) -> None:
        """Adds the terms over the loops `over`. A long float sum goes by parts, for accuracy."""
        function, (var, *inner) = self.function, over
        steps = [v.extent.value if isinstance(v.extent, Const) else _UNKNOWN for v in over]
        rounds = total.op == "add" and is_float(total.dtype)
        lanes, bounds = 1 if inner else width, None
        chunk, long = self.chunks
        self.hoist([total.body])
        with ExitStack() as nest:
            if rounds and steps[0] >= long * lanes:
                stop, start, size = self.value(var.extent), function.fresh("chunk"), chunk * lanes
                nest.enter_context(function.block(f"for {start} in range(0, {stop}, {size})"))
                into = nest.enter_context(self._part(into, zero))
                bounds = start, f"minimum({start} + {size}, {stop})"
            nest.enter_context(self.loop(var, function.fresh("k"), lanes, bounds))
            if not inner:
                self._step(total, into)
            else:
                if rounds and math.prod(steps[1:]) >= _WORTH_A_PART * width:
                    into = nest.enter_context(self._part(into, zero))
                self._accumulate(total, inner, width, into, zero)

    @contextmanager
    def _part(self, whole: str, zero: str) -> Iterator[str]:
        yield (part := self.function.assign("part", zero))
        self.function.line(f"{whole} = {whole} + {part}")

    def _step(self, total: Reduce, into: str) -> None:
        match total:
            case Reduce("add", _, Apply("mul", (left, right))):
                text = f"{self.multiply_add}({self.value(left)}, {self.value(right)}, {into})"
            case _:
                text = combine_text(total.op, into, self.value(total.body), total.dtype)
        lanes = self.function.blocks[-1].lanes.get(total.over[-1])
        text = (
            f"masked_update({text}, {into}, {lanes.remaining})"
            if lanes and lanes.remaining
            else text
        )
        self.function.line(f"{into} = {text}")

    def unroll_and_jam(self, totals: Sequence[Reduce]) -> None:
        """Writes sums with the same loops as one nest, whose innermost loop is unrolled."""
        function, (*outer, last) = self.function, totals[0].over
        sums = [function.assign("acc", self._identity(total, 1)) for total in totals]
        bodies = [total.body for total in totals]
        terms = [substitute(bodies, {last: const(step)}) for step in range(estimate(last.extent))]
        self.expect([term for step in terms for term in step])
        with ExitStack() as nest:
            for var in outer:
                nest.enter_context(self.loop(var, function.fresh("k")))
            for step in terms:
                for total, term, into in zip(totals, step, sums, strict=True):
                    self._step(Reduce(total.op, total.over, term), into)
        function.blocks[-1].values.update(zip(totals, sums, strict=True))

    def _fold(self, fold: Fold) -> str:
        function = self.function
        lanes = function.lanes(fold.free)
        width = lanes.width if lanes else 1
        names = [
            function.assign("state", self._broadcast(self.value(first), 1, width))
            for first in fold.initial
        ]
        self.hoist(fold.yields)
        with self.loop(fold.counter, function.fresh("k")):
            block = function.blocks[-1]
            block.bound.update(fold.states)
            block.values.update(zip(fold.states, names, strict=True))
            block.lanes.update(dict.fromkeys(fold.states, lanes) if lanes else {})
            following = [self._broadcast(self.value(expr), 1, width) for expr in fold.yields]
            function.line(f"{', '.join(names)} = {', '.join(following)}")
        return function.blocks[-1].values.setdefault(fold, " ".join(names))
