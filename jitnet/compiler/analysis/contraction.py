"""Matches a contraction (a GEMM), and sorts its axes into batch, M, N and K."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jitnet.compiler.analysis import encoding
from jitnet.compiler.analysis.loops import inner_loops, stride_hint, trip_count
from jitnet.compiler.constants import is_constant
from jitnet.compiler.ir.dtypes import FLOAT32, INT32, bit_width
from jitnet.compiler.ir.expr import (
    Apply,
    Const,
    Expr,
    Fold,
    Load,
    Reduce,
    Var,
    loads,
    variables,
    walk_data,
)
from jitnet.compiler.ir.graph import Input
from jitnet.compiler.ir.kernel import Kernel, Pattern
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build

_SKINNY_N, _SKINNY_BATCH = 4, 8
_LARGER = 64  # times the size of A, beside which a copy of A costs nothing
_MAX_FACTORS = 9
_TINY_K = 16  # as in the gradient of a strided depthwise convolution, whose N is the phases


@dataclass(frozen=True)
class Contraction(Pattern):
    """`reduction` is `sum(a * b)`. Only `a` reads the `m` axes, and only `b` the `n` axes."""

    reduction: Reduce
    a: Expr
    b: Expr
    m: tuple[Var, ...]
    n: tuple[Var, ...]
    may_prepack: bool = True
    blocks: tuple[Var, ...] = ()
    """The axes of an outer sum, which scales the result of this one for each block of K."""

    @property
    def k(self) -> tuple[Var, ...]:
        """The summed axes."""
        return self.reduction.over

    @property
    def is_prepacked(self) -> bool:
        """Whether `b` is a constant, and so can be packed once."""
        static = [var for var in self.b.free if _is_static(var)]
        is_static = all(map(_is_static, self.k))
        return self.may_prepack and is_static and is_constant(self.b, static)

    @property
    def is_encoded(self) -> bool:
        """Whether `b` is a large constant that is smaller as the leaves of its formula."""
        b = build.unwidened(self.b)
        if isinstance(b, Load) and not any(i.reads for i in b.index):
            return False
        size = trip_count(variables(b))
        if size < OPTIONS.min_encoded_operand or not self.is_prepacked:
            return False
        leaves = encoding.leaves(b, k := (*self.blocks, *self.k))
        # Leaves that many columns share, as in Winograd's filters, would be decoded for each.
        has_codes = any(leaf.value.free >= b.free - {*k} for leaf in leaves)
        return has_codes and encoding.size(leaves) < size * bit_width(b.dtype)

    def batch(self, axes: Sequence[Expr]) -> list[Var]:
        """Those of `axes` that are in neither M nor N."""
        return [x for x in axes if isinstance(x, Var) and x not in self.m and x not in self.n]

    def is_skinny(self, axes: Sequence[Expr], max_k: int) -> bool:
        """Whether it is a batch of GEMMs so thin that they run best in plain loops."""
        is_thin = trip_count(self.n) <= _SKINNY_N and trip_count(self.k) <= max_k
        return is_thin and trip_count(self.batch(axes)) >= _SKINNY_BATCH

    def has_flat_n(self, axes: Sequence[Expr]) -> bool:
        """Whether N is as good as one axis: the last of `axes`, and of a B that is row-major."""
        match build.unwidened(self.b):
            case Load(Input(), position):
                return position[-len(self.n) :] == self.n == (*axes[-len(self.n) :],)
        return False

    def swapped(self) -> Contraction:
        """The same GEMM with A and B, and so M and N, exchanged."""
        return replace(self, a=self.b, b=self.a, m=self.n, n=self.m)


@dataclass(frozen=True)
class Gemvs(Pattern):
    """GEMVs with the same A, N and K. A may contain the `statistics`, innermost first."""

    gemms: tuple[Contraction, ...]
    statistics: tuple[Reduce, ...] = ()


def _is_static(var: Expr) -> bool:
    return isinstance(var, Var) and isinstance(var.extent, Const)


def as_contraction(expr: Expr, axes: Sequence[Expr]) -> Contraction | None:
    """Matches `expr` as a GEMM over `axes`, if each operand's elements are reused.

    With constant weights, M may be empty (a GEMV). B is the constant operand, or else the one with
    fewer loops of its own, or else the one with the last axis.
    """
    if not (isinstance(expr, Reduce) and expr.op == "add"):
        return None
    operands = split_factors(expr.body, frozenset(axes))
    if operands is None or not all(var.extent.is_size for var in expr.over):
        return None
    a, b = operands
    m, n = (
        tuple(axis for axis in axes if isinstance(axis, Var) and axis in one.free - other.free)
        for one, other in (operands, operands[::-1])
    )
    found = Contraction(expr, a, b, m, n)
    options = [c for c in (found, found.swapped()) if c.n and (c.m or c.is_prepacked)]
    best = max(
        options,
        key=lambda c: (
            c.is_prepacked,
            -1 if c.has_flat_n(axes) else -len(c.n),
            axes.index(c.n[-1]),
        ),
        default=None,
    )
    return None if best is None or best.is_skinny(axes, _TINY_K) else best


def operands_of(op: str, expr: Expr, most: int = _MAX_FACTORS) -> list[Expr]:
    """Flattens a tree of the associative `op` into up to `most` operands, from left to right."""
    operands, pending = list[Expr](), [expr]
    while pending:
        match pending.pop():
            case Apply(own, (first, second)) if (
                own == op and len(operands) + len(pending) < most - 1
            ):
                pending += [second, first]
            case operand:
                operands.append(operand)
    return operands


def split_factors(body: Expr, axes: frozenset[Expr]) -> tuple[Expr, Expr] | None:
    """Groups the factors of `body` into two operands, by the axes that they read."""
    factors = operands_of("mul", body)
    if len(factors) < 2 or any(isinstance(part, Reduce | Fold) for part in walk_data([body])):
        return None
    for a, b in (body.args, body.args[::-1]) if len(factors) > 2 else ():
        if (
            a.reads
            and not b.free <= axes
            and not b.free & axes <= a.free
            and is_constant(b, [*b.free])
        ):
            return a, b  # weights keep their scales
    widest = max(factors, key=lambda factor: len(factor.free & axes))
    others = [factor for factor in factors if not factor.free & axes <= widest.free]
    others = others or [factor for factor in factors if factor is not widest]
    groups = [factor for factor in factors if factor not in others], others
    if not others or not all(any(factor.reads for factor in group) for group in groups):
        return None
    a, b = (build.combine("mul", group) for group in groups)
    return a, b


def match_contraction(kernel: Kernel) -> Contraction | None:
    """The GEMM that `kernel` computes, if that is its only loop and the rest its epilogue."""
    loops = inner_loops(kernel)
    if len(loops) not in (1, 2) or kernel.sequential or any(x.combine for x in kernel.stores):
        return None
    found = as_contraction(loops[0], kernel.axes) if loops[0].free >= set(kernel.axes) else None
    if found and len(loops) == 2:
        return _in_blocks(found, loops[1])
    return replace(found, may_prepack=False) if found and kernel.is_fallback else found


def _in_blocks(gemm: Contraction, outer: Expr) -> Contraction | None:
    """`gemm` as the integer sum over one block, if `outer` adds those up as floats."""
    if not (isinstance(outer, Reduce) and outer.op == "add" and outer.dtype == FLOAT32):
        return None
    is_blocked = gemm.reduction.dtype == INT32 and gemm.b.free >= {*outer.over}
    return replace(gemm, blocks=outer.over) if is_blocked and gemm.is_prepacked else None


def scrambles_b(gemm: Contraction, inner: Var) -> bool:
    """Whether a small A has its K axes in another order than a large B, as after a flatten."""
    is_large = trip_count(gemm.n) >= _LARGER * trip_count(gemm.m) and not gemm.is_prepacked
    rows = (x.index[-1] for x in loads(gemm.b) if x.index and x.free >= {*gemm.k, *gemm.n})
    return is_large and any(i.free >= {*gemm.k} and stride_hint(i, inner) > 1 for i in rows)


def gemm_of(kernel: Kernel) -> Contraction | None:
    """The GEMM that is recorded on `kernel`, if any."""
    return kernel.pattern if isinstance(kernel.pattern, Contraction) else None


def match_depthwise(kernel: Kernel) -> Contraction | None:
    """Matches a depthwise convolution or a gradient of one: a sliding window with no M and N.

    The kernel must not be flat yet.
    """
    match inner_loops(kernel):
        case [Reduce("add", over, Apply("mul", (a, b))) as reduction] if not kernel.sequential:
            indices = ((i for x in loads(side) for i in x.index if not i.reads) for side in (a, b))
            axes = {*kernel.axes}
            first, second = ({i for i in x if i.free & {*over} and i.free & axes} for x in indices)
            slides = first != second  # and not a part of one axis, as a norm's group is
            if slides and a.reads and b.reads and not as_contraction(reduction, kernel.axes):
                return Contraction(reduction, a, b, (), ())
    return None
