"""Recognising a sum of products, and sorting its axes by which operand reads them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.constants import is_constant
from jitnet.compiler.ir.expr import Apply, Const, Expr, Fold, Reduce, Var, loads, walk
from jitnet.compiler.ir.kernel import Kernel, Pattern
from jitnet.compiler.symbolic import build

_SKINNY_N, _SKINNY_BATCH = 4, 8
_TINY_K = 16  # as in the gradient of a strided depthwise convolution, whose N is the phases


@dataclass(frozen=True)
class Contraction(Pattern):
    """`total` is the sum of `left * right`. Only `left` reads `rows`, only `right` `columns`."""

    reduction: Reduce
    a: Expr
    b: Expr
    m: tuple[Var, ...]
    n: tuple[Var, ...]
    may_prepack: bool = True

    @property
    def k(self) -> tuple[Var, ...]:
        """The summed axes."""
        return self.reduction.over

    @property
    def is_prepacked(self) -> bool:
        """Whether `right` is a constant, and so can be packed once."""
        static = [var for var in self.b.free if _is_static(var)]
        is_static = all(map(_is_static, self.k))
        return self.may_prepack and is_static and is_constant(self.b, static)

    def batch(self, axes: Sequence[Expr]) -> list[Var]:
        """Those of `axes` that are in neither M nor N."""
        return [x for x in axes if isinstance(x, Var) and x not in self.m and x not in self.n]

    def is_skinny(self, axes: Sequence[Expr], max_k: int) -> bool:
        """Whether it is a batch of GEMMs so thin that they run best in plain loops."""
        is_thin = trip_count(self.n) <= _SKINNY_N and trip_count(self.k) <= max_k
        return is_thin and trip_count(self.batch(axes)) >= _SKINNY_BATCH

    def swapped(self) -> Contraction:
        """The same sum, with rows for columns."""
        return replace(self, a=self.b, b=self.a, m=self.n, n=self.m)


def _is_static(var: Expr) -> bool:
    return isinstance(var, Var) and isinstance(var.extent, Const)


def as_contraction(expr: Expr, axes: Sequence[Expr]) -> Contraction | None:
    """`expr` as a contraction over `axes`, if each operand's elements are used many times over.

    A product with a constant matrix counts even when there is a single row. The columns are the
    constant's, or else those of the operand with fewer axes of its own, or else the last.
    """
    if not (isinstance(expr, Reduce) and expr.op == "add"):
        return None
    operands = _operands(expr.body, frozenset(axes))
    if operands is None or not all(var.extent.is_size for var in expr.over):
        return None
    left, right = operands
    rows, columns = (
        tuple(axis for axis in axes if isinstance(axis, Var) and axis in one.free - other.free)
        for one, other in (operands, operands[::-1])
    )
    found = Contraction(expr, left, right, rows, columns)
    options = [c for c in (found, found.swapped()) if c.n and (c.m or c.is_prepacked)]
    best = max(
        options,
        key=lambda c: (c.is_prepacked, -len(c.n), axes.index(c.n[-1])),
        default=None,
    )
    return None if best is None or best.is_skinny(axes, _TINY_K) else best


def _operands(body: Expr, axes: frozenset[Expr]) -> tuple[Expr, Expr] | None:
    """The factors of `body`, multiplied together in two groups by the axes that they read."""
    factors: list[Expr] = []
    pending = [body]
    while pending:
        match pending.pop():
            case Apply("mul", (first, second)) if len(factors) + len(pending) < 8:
                pending += [second, first]
            case factor:
                factors.append(factor)
    if len(factors) < 2 or any(isinstance(part, Reduce | Fold) for part in walk([body])):
        return None
    widest = max(factors, key=lambda factor: len(factor.free & axes))
    others = [factor for factor in factors if not factor.free & axes <= widest.free]
    others = others or [factor for factor in factors if factor is not widest]
    groups = [factor for factor in factors if factor not in others], others
    if not others or not all(any(factor.reads for factor in group) for group in groups):
        return None
    left, right = (functools.reduce(lambda a, b: build.apply("mul", a, b), g) for g in groups)
    return left, right


def match_contraction(kernel: Kernel) -> Contraction | None:
    """The contraction that `kernel` computes, if that is its only loop and all else follows it."""
    loops = inner_loops(kernel)
    if len(loops) != 1 or kernel.sequential or any(store.combine for store in kernel.stores):
        return None
    found = as_contraction(loops[0], kernel.axes) if loops[0].free >= set(kernel.axes) else None
    return replace(found, may_prepack=False) if found and kernel.is_fallback else found


def gemm_of(kernel: Kernel) -> Contraction | None:
    """The GEMM that is recorded on `kernel`, if any."""
    return kernel.pattern if isinstance(kernel.pattern, Contraction) else None


def match_depthwise(kernel: Kernel) -> Contraction | None:
    """The kernel's one sum, if it weighs a sliding window and yet has no rows and columns.

    That is a depthwise convolution, or a gradient of one. Its loads must not be flat yet.
    """
    match inner_loops(kernel):
        case [Reduce("add", over, Apply("mul", (left, right))) as total] if not kernel.sequential:
            places = (i.free for load in loads(total) for i in load.index if not i.reads)
            slides = any(free & {*over} and free & {*kernel.axes} for free in places)
            if slides and left.reads and right.reads and not as_contraction(total, kernel.axes):
                return Contraction(total, left, right, (), ())
    return None
