"""Block sparsity: restricts a block of rows to the columns that a mask leaves it.

    y[i] = add(where(j <= i, f(i, j), 0) for j < n)    ->    the same for j < the block's last i + 1

Conditions on indices are bounded by range analysis, and those on data are evaluated once for each
block. It is safe if every term outside the mask is the identity of its reduction. A masked weight
counts as zero whatever it multiplies, so a NaN in a skipped block does not reach the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jitnet.compiler.analysis.loops import inner_loops, is_costly, loops_in, subexpressions
from jitnet.compiler.analysis.masks import conjuncts
from jitnet.compiler.ir.dtypes import INT64, is_float
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Reduce,
    Source,
    Var,
    const,
    loads,
    variables,
    walk,
)
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.ir.kernel import Kernel, Launch
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.tiling.loops import BlockLoop, Subrange
from jitnet.compiler.passes.tiling.outside import Outside
from jitnet.compiler.passes.tiling.regions import Axis, Region, size_of
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute

_MIN_WORK = 8  # simple operations for each element of the mask, from which skipping pays
_MAX_CONDITION = 48  # expressions


class Mask(NamedTuple):
    """The condition of a `where` or a load, which yields zero or an infinity unless it holds."""

    condition: Expr
    row: Var
    column: Var
    elements: int
    """The size of the masked value."""


def candidates(kernel: Kernel) -> Iterator[Mask]:
    """The masks of `kernel` that have a long axis, with each choice of rows and columns."""
    loops = [
        *kernel.axes,
        *(v for x in inner_loops(kernel) if isinstance(x, Reduce) for v in x.over),
    ]
    if all(size_of(var.extent) < OPTIONS.min_masked_length for var in loops):
        return
    for part in walk(kernel.roots, lambda x: x.args if x.reads else ()):
        if (condition := _condition_of(part)) is None or not condition.free <= {*loops}:
            continue
        if not all(var.extent.is_size for var in variables(part)) or _is_left_to_flash(
            kernel, condition
        ):
            continue
        elements = size_of(*(var.extent for var in variables(part)))
        if not _is_structural(condition, elements) or _is_border(condition):
            continue
        ordered = sorted(
            variables(condition), key=lambda var: (-size_of(var.extent), loops.index(var))
        )
        for row, column in itertools.permutations(ordered[:2], 2):
            length = OPTIONS.min_masked_length
            if size_of(column.extent) >= length and elements >= length * length:
                yield Mask(condition, row, column, elements)


def _condition_of(part: Expr) -> Expr | None:
    match part:
        case Apply("where", (Apply("ne", (x, _)), Apply("mul", (y, _)), _)) if x is y:
            return None  # `mul_no_nan`, whose cotangent is seldom zero in whole blocks
        case Apply("where", (condition, value, fill)) if value.reads and _is_fill(fill):
            return condition
        case Apply("where", (condition, fill, value)) if value.reads and _is_fill(fill):
            return build.apply("not", condition)
        case Load(mask=mask) if is_float(part.dtype) and not mask.reads:
            linking = [x for x in conjuncts(mask) if sum(map(_is_long, variables(x))) > 1]
            return build.all_of(linking) if linking else None
    return None


def _is_long(var: Var) -> bool:
    return isinstance(var.extent, Const) and var.extent.value >= OPTIONS.min_masked_length


def _is_structural(condition: Expr, elements: int) -> bool:
    """Whether a condition is cheap, and may fail in whole blocks.

    One on the values themselves, as in a ReLU, or on random numbers, as in dropout, does not.
    """
    read = (load for load in loads(condition) if is_float(load.dtype))
    is_on_values = any(2 * size_of(*source_of(load).shape) > elements for load in read)
    is_cheap = not loops_in(condition) and len(subexpressions([condition])) <= _MAX_CONDITION
    return is_cheap and not is_on_values


def _is_border(condition: Expr) -> bool:
    """Whether it only cuts a short window at the two ends of a long axis, as padding does."""
    long = [var for var in variables(condition) if _is_long(var)]
    if condition.reads or len(long) != 1:
        return False
    eighth = size_of(long[0].extent) // 8
    middle = add(index.variable(const(6 * eighth)), eighth)
    return substitute([condition], {long[0]: middle}) == [TRUE]


def _is_fill(expr: Expr) -> bool:
    return is_float(expr.dtype) and isinstance(expr, Const) and abs(expr.value) in (0, math.inf)


def _is_left_to_flash(kernel: Kernel, condition: Expr) -> bool:
    """Flash attention skips by a causal mask itself, and models run it at any length."""
    is_causal = not condition.reads and len(conjuncts(condition)) == 1
    is_static = all(isinstance(var.extent, Const) for var in variables(condition))
    return kernel.is_flash and (is_causal or not is_static)


class Window(NamedTuple):
    """A mask that a whole region may skip by."""

    mask: Mask
    columns: Axis
    fills: Mapping[Source, Expr]
    """The value outside the mask of each node that has a single one."""

    def select(self, loop: BlockLoop, rows: Subrange) -> Subrange:
        """Adds the launches that find the columns of a block of `rows`."""
        length, width = self.mask.column.extent, OPTIONS.block_columns
        count = index.ceildiv(length, width)
        block = index.variable(count)
        is_active = build.load(loop.stored([block], self._reaches(rows, block, width)), (block,))
        if self.mask.condition.reads and index.is_multiple(length, width) and count is not ONE:
            order = loop.argsorted([block], build.cast(build.apply("not", is_active), INT64))
            active = build.reduce("add", [block], build.cast(is_active, INT64))
            extent = mul(loop.size(build.apply("maximum", active, ONE), count), width)

            def position(j: Expr) -> Expr:
                number = build.load(order, (index.floordiv(j, const(width)),))
                return add(mul(number, width), index.mod(j, const(width)))

            return Subrange(extent, position)
        lowest = build.reduce(
            "minimum", [block], build.apply("where", is_active, block, sub(count, 1))
        )
        start = build.load(loop.stored((), build.apply("mul", lowest, const(width))), ())
        ends = build.apply(
            "where", is_active, index.minimum(mul(add(block, 1), width), length), ZERO
        )
        columns = build.apply("sub", build.reduce("maximum", [block], ends), start)
        return Subrange(
            loop.size(build.apply("maximum", columns, ONE), length), lambda j: add(start, j)
        )

    def _reaches(self, rows: Subrange, block: Expr, width: int) -> Expr:
        """Whether the mask may hold anywhere in `rows` and in one `block` of columns."""
        condition, row, column, _ = self.mask
        i, j, start = index.variable(rows.extent), index.variable(const(width)), mul(block, width)
        ends = {
            row: (rows.position(ZERO), rows.position(sub(rows.extent, 1))),
            column: (start, add(start, width - 1)),
        }
        parts = conjuncts(condition)
        bounded = [_at_best_corner(part, ends) for part in parts]
        rest = build.all_of(x for x, own in zip(parts, bounded, strict=True) if not own)
        last = index.minimum(add(start, j), sub(column.extent, 1))
        [rest] = substitute([rest], {row: rows.position(i), column: last})
        anywhere = build.all_of([*filter(None, bounded), rest])
        others = [var for var in variables(condition) if var not in ends]
        return build.reduce("maximum", [x for x in (*others, i, j) if x in anywhere.free], anywhere)


def _at_best_corner(condition: Expr, ends: Mapping[Var, tuple[Expr, Expr]]) -> Expr | None:
    """An affine comparison, at the corner of a block at which it comes nearest to holding."""
    if not (isinstance(condition, Apply) and condition.op == "nonnegative"):
        return None
    corner: dict[Expr, Expr] = {}
    for var, (low, high) in ends.items():
        if not isinstance(step := polynomials.stride(condition.args[0], var), Const):
            return None
        corner[var] = high if step.value > 0 else low
    return substitute([condition], corner)[0]


def window(region: Region, rows: Axis, seed: Launch, mask: Mask) -> Window | None:
    """The window of `mask`, if no result of `region` depends on the columns outside it."""
    if any(load.source in region.passed for load in loads(mask.condition)):
        return None
    axes = {var: region.follow(seed, var, region.large) for var in variables(mask.condition)}
    if (columns := axes.pop(mask.column)) is None or {*region.large} - columns.positions.keys():
        return None
    if not all(axis.is_plain for axis in (columns, *axes.values()) if axis):
        return None
    fills: dict[Source, Expr] = {}
    work = 0
    for launch in (x for x in region.inside if columns.loops[x]):
        own = {var: axis.loops[launch] for var, axis in axes.items() if axis}
        known: dict[Expr, Expr] = {
            var: next(iter(found)) for var, found in own.items() if len(found) == 1
        }
        if len(known) < len(axes) or len(rows.loops[launch]) > 1:
            return None
        [condition] = substitute([mask.condition], known)
        columns.loops[launch] |= _other_instances(launch.kernel, condition, mask.column)
        for var in columns.loops[launch]:
            outside = Outside(substitute([condition], {mask.column: var})[0], var, fills, columns)
            if not outside.can_skip(launch.kernel, region, *rows.loops[launch]):
                return None
        work = max(work, _work(launch.kernel))
    is_costly_enough = work >= _MIN_WORK * size_of(*(x.extent for x in variables(mask.condition)))
    exact = {node: fill for node, fill in fills.items() if isinstance(fill, Const)}
    return Window(mask, columns, exact) if is_costly_enough else None


def _other_instances(kernel: Kernel, condition: Expr, column: Var) -> set[Var]:
    """The variables of the reductions in which `condition` occurs, as a softmax has three."""
    parts = set(walk(kernel.roots))
    loops = (var for x in inner_loops(kernel) if isinstance(x, Reduce) for var in x.over)
    same = (var for var in loops if var.extent is column.extent and var not in condition.free)
    return {var for var in same if substitute([condition], {column: var})[0] in parts}


def _work(kernel: Kernel) -> int:
    parts = (x for x in walk(kernel.roots) if isinstance(x, Apply) and x.reads)
    return max(
        (size_of(*(v.extent for v in variables(x))) * _MIN_WORK ** is_costly(x) for x in parts),
        default=0,
    )
