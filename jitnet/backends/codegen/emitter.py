"""The emitter that each device extends. It adds a kernel's inner loops: reductions and folds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from jitnet.backends.codegen.accesses import MemoryEmitter, combine_text
from jitnet.backends.codegen.source import Lanes
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    Apply,
    Const,
    Expr,
    Fold,
    FoldResult,
    Reduce,
    Var,
    While,
    const,
    serials,
    walk,
)
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

_CHUNK = 128  # terms of a float sum that get their own accumulator, at almost no cost
_UNKNOWN = 1 << 20  # the trip count assumed for a symbolic loop


class Emitter(MemoryEmitter):
    """Emits any expression of a kernel."""

    chunks = _CHUNK, 2 * _CHUNK
    """For blocked summation of floats: a chunk's length, and the shortest loop that is chunked."""

    def bound(self, text: str, extent: Expr, rows: int = 1) -> Expr:
        """A new IR variable in the innermost block, whose value is a name or an `Infix`."""
        var, block = Var(next(serials), extent), self.function.blocks[-1]
        block.bound.add(var)
        block.values[var], block.rows[var] = text, rows
        return var

    def hoist(self, roots: Sequence[Expr]) -> None:
        """Emits the inner loops of `roots` whose free variables are all bound already."""
        function = self.function
        bound = {var for block in function.blocks for var in (*block.bound, *block.values)}
        for expr in walk(roots, lambda e: e.args if e.reads and function.find(e) is None else ()):
            if isinstance(expr, Reduce | FoldResult) and expr.free <= bound:
                self.value(expr)

    def _emit(self, expr: Expr) -> str:
        match expr:
            case Reduce():
                return self._reduce(expr)
            case FoldResult(fold, position):
                return self._fold(fold)[position]
        return super()._emit(expr)

    def _broadcast(self, text: str, rows: int, width: int) -> str:
        return text if rows == width == 1 else f"tile({text}, {rows}, {width})"

    def _reduce(self, reduction: Reduce, own: int = 1) -> str:
        """Emits `reduction`, with its innermost loop vectorized to `own` lanes."""
        return self._reduce_together([reduction], own)[reduction]

    def _reduce_together(self, reductions: Sequence[Reduce], own: int) -> dict[Reduce, str]:
        """Emits independent reductions with the same variables as one loop nest."""
        assign = self.function.assign
        zeros = {x: self._identity(x, own) for x in reductions}
        accs = {x: assign("acc", zero) for x, zero in zeros.items()}
        self._accumulate(accs, reductions[0].over, own, zeros)
        return {
            x: acc if own == 1 else assign("v", f"{x.op}_lanes({acc})") for x, acc in accs.items()
        }

    def _identity(self, reduction: Reduce, own: int) -> str:
        """The initial value of the accumulator."""
        outer, rows = self.function.lanes(reduction.free), self.function.rows(reduction.free)
        zero = self.value(const(identity(reduction.op, reduction.dtype), reduction.dtype))
        return self._broadcast(zero, rows, outer.width if outer else own)

    def _accumulate(
        self, accs: dict[Reduce, str], over: Sequence[Var], width: int, zeros: dict[Reduce, str]
    ) -> None:
        """Emits the loops `over`. A long float sum is blocked, which bounds its rounding error."""
        function, (var, *inner) = self.function, over
        steps = [v.extent.value if isinstance(v.extent, Const) else _UNKNOWN for v in over]
        sums = {x: zeros[x] for x in accs if x.op == "add" and is_float(x.dtype)}
        lanes, bounds = 1 if inner else width, None
        chunk, long = self.chunks
        self.hoist([reduction.body for reduction in accs])
        with ExitStack() as nest:
            if sums and steps[0] >= long * lanes:
                stop, start, size = self.value(var.extent), function.fresh("chunk"), chunk * lanes
                nest.enter_context(function.block(f"for {start} in range(0, {stop}, {size})"))
                accs = nest.enter_context(self._partial_sums(accs, sums))
                bounds = start, f"minimum({start} + {size}, {stop})"
            nest.enter_context(self.loop(var, function.fresh("k"), lanes, bounds))
            if not inner:
                for reduction, acc in accs.items():
                    self._step(reduction, acc)
            else:
                if math.prod(steps[1:]) >= _CHUNK * width:
                    accs = nest.enter_context(self._partial_sums(accs, sums))
                self._accumulate(accs, inner, width, zeros)

    @contextmanager
    def _partial_sums(
        self, accs: dict[Reduce, str], zeros: dict[Reduce, str]
    ) -> Iterator[dict[Reduce, str]]:
        parts = {x: self.function.assign("part", zero) for x, zero in zeros.items()}
        yield accs | parts
        for reduction, part in parts.items():
            self.function.line(f"{accs[reduction]} = {accs[reduction]} + {part}")

    def _step(self, reduction: Reduce, acc: str) -> None:
        match reduction:
            case Reduce("add", _, Apply("mul", (left, right))):
                text = f"{self.multiply_add}({self.value(left)}, {self.value(right)}, {acc})"
            case _:
                text = combine_text(reduction.op, acc, self.value(reduction.body), reduction.dtype)
        lanes = self.function.blocks[-1].lanes.get(reduction.over[-1])
        if lanes and lanes.remaining:
            text = f"masked_update({text}, {acc}, {lanes.remaining})"
        self.function.line(f"{acc} = {text}")

    def unroll_and_jam(self, reductions: Sequence[Reduce], unrolled: Sequence[Var]) -> None:
        """Emits reductions over the same loops as one nest, with some of those `unrolled`."""
        function, outer = self.function, [x for x in reductions[0].over if x not in unrolled]
        accs = [function.assign("acc", self._identity(reduction, 1)) for reduction in reductions]
        bodies = [reduction.body for reduction in reductions]
        steps = itertools.product(*(map(const, range(estimate(x.extent))) for x in unrolled))
        terms = [substitute(bodies, dict(zip(unrolled, step, strict=True))) for step in steps]
        self.expect([term for step in terms for term in step])
        with ExitStack() as nest:
            for var in outer:
                nest.enter_context(self.loop(var, function.fresh("k")))
            for step in terms:
                for x, term, acc in zip(reductions, step, accs, strict=True):
                    self._step(Reduce(x.op, x.over, term), acc)
        function.blocks[-1].values.update(zip(reductions, accs, strict=True))

    def prefetch(self, roots: Sequence[Expr], step: Var) -> None:
        """Emits prefetches for a later `step` of a serial loop. Devices override this."""

    def _while(self, running: str, lanes: Lanes | None) -> AbstractContextManager[object]:
        """Opens a loop that runs while any lane is `running`. Lanes past the end never start."""
        function, condition = self.function, f"any_lane({running})" if lanes else running
        if lanes and lanes.remaining:
            function.line(f"{running} = {running} & tail_mask({lanes.remaining}, {lanes.width})")
        return function.block(f"while {self._interruptible(condition)}")

    def _interruptible(self, condition: str) -> str:
        """A loop's `condition`, which the host may override. Devices override this."""
        return condition

    def _fold(self, fold: Fold) -> list[str]:
        function, lanes = self.function, self.function.lanes(fold.free)
        width = lanes.width if lanes else 1
        initial = (self._broadcast(self.value(first), 1, width) for first in fold.initial)
        names = [function.assign("state", text) for text in initial]
        self.hoist(fold.yields)
        is_while = isinstance(fold, While)
        with (
            self._while(names[0], lanes)
            if is_while
            else self.loop(fold.counter, function.fresh("k"))
        ):
            block = function.blocks[-1]
            block.bound.update(fold.states)
            block.values.update(zip(fold.states, names, strict=True))
            block.lanes.update(dict.fromkeys(fold.states, lanes) if lanes else {})
            self.prefetch(fold.yields, fold.counter)
            updates = [self._broadcast(self.value(expr), 1, width) for expr in fold.yields]
            function.line(f"{', '.join(names)} = {', '.join(updates)}")
        function.blocks[-1].values.update((FoldResult(fold, n), x) for n, x in enumerate(names))
        return names
