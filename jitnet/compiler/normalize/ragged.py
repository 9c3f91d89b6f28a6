"""Pads a ragged range to a rectangular one with a mask, so that its terms can be tensors.

    sum(x[k] for k <= i)            ->  sum(where(k <= i, x[k], 0) for k < n)
    sum(x[k] for i - 8 < k <= i)    ->  sum(where(k >= 0, x[k], 0) for k = i - 7 + t, t < 8)

A short window keeps coordinates relative to its start, so its cost stays linear. Any other range
takes absolute ones, in which a sum of products is a GEMM. A window is a GEMM too if a block of rows
shares the columns that any of them reaches:

    k = i - 7 + t, t < 8    ->    i = b * 4 + r, k = b * 4 - 7 + t, t < 11
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import BOOL, is_float
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Assert,
    Const,
    Expr,
    Fold,
    Load,
    Reduce,
    Var,
    While,
    const,
    loads,
    variables,
    walk,
)
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate

_LOOSE_BOUND = 2**15 - 1  # a bound this large may be just the limit of an integer type
_USELESS_BOUND = 2**31 - 1
_MAX_CLAMPS = 3
_MIN_BAND, _MAX_BAND_ROWS = 16, 32
_MAX_ATTENTION_BAND = 192


class Padding(NamedTuple):
    """Rectangular ranges that cover ragged ones."""

    over: tuple[Expr, ...]
    values: dict[Expr, Expr]
    """Each old variable, in terms of the new ones."""
    inside: Expr = TRUE
    """The mask of the true ranges."""
    covers: Expr = TRUE
    """Whether all of them is covered. Only a masked load can run past the end of its axis."""
    is_absolute: bool = True
    """Whether the variables index the operands by themselves, and not as offsets into a window."""
    blocks: Mapping[Expr, Expr] = {}
    """If the rows are split into blocks: the two new variables, in terms of the row."""
    is_row: Expr = TRUE
    """Whether a row of the last block exists."""

    def unblocked(self, expr: Expr) -> Expr:
        """`expr`, in terms of the original row."""
        return substitute([expr], self.blocks)[0]


def pad_for_gemm(reduction: Reduce) -> Padding | None:
    """Pads the ranges of `reduction` so that all rows, or a block of them, share their columns."""
    if len(reduction.over) == 1 and (band := _band(reduction.over[0], reduction.body)):
        return band
    padded = pad_all(reduction, stays_inside=True)
    from_data = any(var.extent.reads for var in reduction.over)
    return padded if padded and (padded.is_absolute or not from_data) else None


def pad_for_attention(reduction: Reduce) -> Padding | None:
    """`pad_for_gemm`, but a wide window takes all keys: attention skips the blocks outside it."""
    padded, [var] = pad_for_gemm(reduction), reduction.over
    if padded and padded.blocks and estimate(build.extent(padded.over[0])) > _MAX_ATTENTION_BAND:
        length = functools.reduce(index.maximum, _indices_along(var, [reduction.body]).values())
        absolute = _covering(var, _start(var, [reduction.body]), ZERO, length)
        return absolute if absolute.covers is TRUE else padded
    return padded


def without_clamps(condition: Expr) -> Expr:
    """Splits each `i >= max(a, b)` in `condition` into `i >= a and i >= b`, which are affine."""

    def split(part: Expr) -> Expr:
        is_bound = isinstance(part, Apply) and part.op == "nonnegative" and not part.reads
        for atom in polynomials.atoms(part.args[0]) if is_bound else ():
            match atom, polynomials.linear(part.args[0], atom):
                case (Apply("maximum"), (Const(value=-1) as sign, rest)) | (
                    Apply("minimum"),
                    (Const(value=1) as sign, rest),
                ) if atom.free:
                    gaps = (add(mul(sign, side), rest) for side in atom.args)
                    return build.all_of(split(index.at_least(gap, 0)) for gap in gaps)
        return part

    return build.all_of(map(split, build.conjuncts(condition)))


def _band(var: Var, body: Expr) -> Padding | None:
    """The padding in blocks of rows, for a long window that moves by one column in each row."""
    start = _start(var, [body])
    origin = _unclamped(start)
    width = _upper_bound(sub(add(start, var.extent), origin))
    if not isinstance(width, Const) or width.value < _MIN_BAND or var.extent.reads or origin.reads:
        return None
    match variables(origin):
        case [row] if row.extent.is_size and polynomials.stride(origin, row) is ONE:
            if _spans_much_of(width, row.extent):
                return None
        case _:
            return None
    height = min(_MAX_BAND_ROWS, floor_power_of_two(width.value))
    block, within = index.variable(index.ceildiv(row.extent, height)), index.variable(const(height))
    first, new = mul(block, height), index.variable(const(width.value + height - 1))
    values: dict[Expr, Expr] = {row: add(first, within)}
    start, extent = substitute([start, var.extent], values)
    values[var] = sub(add(substitute([origin], {row: first})[0], new), start)
    return Padding(
        (new,),
        values,
        without_clamps(build.inside([values[var]], [extent])),
        blocks={block: index.floordiv(row, const(height)), within: index.mod(row, const(height))},
        is_row=build.inside([values[row]], [row.extent]),
    )


def pad_all(reduction: Reduce, *, stays_inside: bool) -> Padding | None:
    """Pads each range of `reduction`, outermost first; None if nothing bounds one of them."""
    found = Padding((), {})
    for old in reduction.over:
        var, body = substitute([old, reduction.body], found.values)
        if not isinstance(var, Var):
            found.values[old] = var
        elif own := pad(var, [body], stays_inside=stays_inside):
            guarded = (
                substitute_where(x, {}, found.inside) if x.reads else x
                for x in (own.inside, build.apply("not", own.covers))
            )
            inside, overruns = (build.all_of([found.inside, x]) for x in guarded)
            found = Padding(
                (*found.over, *own.over),
                found.values | {old: own.values[var]},
                inside,
                build.all_of([found.covers, build.apply("not", overruns)]),
                found.is_absolute and own.is_absolute,
            )
        else:
            return None
    return found


def pad(var: Var, bodies: list[Expr], *, stays_inside: bool) -> Padding | None:
    """Pads the range of `var` within `bodies`; None if nothing bounds it.

    If it `stays_inside` the axes that it indexes, those cover it. Otherwise only their lengths do.
    """
    if var.extent.is_size:
        return Padding((var,), {var: var})
    steps = _indices_along(var, bodies)
    start = _start(var, bodies)
    origin = _unclamped(start)
    most = _upper_bound(sub(add(start, var.extent), origin))
    is_loose = most is None or (var.extent.reads and estimate(most) >= _LOOSE_BOUND)
    if steps:
        length = functools.reduce(index.maximum, steps.values())
        # Ranges that data alone delimits, as in CSR, are short and do not overlap.
        overlaps = not start.reads or any(isinstance(x, Var) for x in polynomials.atoms(var.extent))
        if is_loose:
            return _covering(var, start, ZERO if overlaps and stays_inside else start, length)
        absolute = _covering(var, start, ZERO, length)
        if most and _spans_much_of(most, length) and absolute.covers is TRUE:
            return absolute
    if most is None or estimate(most) >= _USELESS_BOUND:
        return None
    return _covering(var, start, origin, most)._replace(covers=TRUE)


def _covering(var: Var, start: Expr, origin: Expr, count: Expr) -> Padding:
    """Covers the positions from `start` on by `count` positions from `origin` on."""
    new = index.variable(index.maximum(count, ZERO))
    old, stop = sub(add(origin, new), start), sub(add(start, var.extent), origin)
    covers = build.all_of([index.at_least(start, origin), index.at_least(count, stop)])
    inside = without_clamps(build.inside([old], [var.extent]))
    is_empty = index.at_least(ZERO, var.extent)
    covers = build.apply("or", covers, is_empty) if var.extent.reads else covers
    return Padding((new,), {var: old}, inside, covers, origin is ZERO)


def _spans_much_of(count: Expr, length: Expr) -> bool:
    is_fixed_window = isinstance(count, Const) and not isinstance(length, Const)
    return not is_fixed_window and 2 * estimate(count) > estimate(length)


def _indices_along(var: Var, bodies: Sequence[Expr]) -> dict[Expr, Expr]:
    """The indices that `var` steps along, each with the length of its axis."""
    return {
        position: length
        for load in loads(*bodies)
        for position, length in zip(load.index, source_of(load).shape, strict=True)
        if polynomials.stride(position, var) not in (None, ZERO)
    }


def _start(var: Var, bodies: list[Expr]) -> Expr:
    """The range's first position, if `var` only occurs in one unit-stride index; else zero."""
    outer = {x for body in (var, *bodies) for x in variables(body)}
    match [*_indices_along(var, bodies)]:
        case [position] if polynomials.stride(position, var) is ONE and position.free <= outer:
            return sub(position, var)
    return ZERO


def _unclamped(start: Expr) -> Expr:
    """`i - 7` for `max(i - 7, 0)`: a window's start, which is affine."""
    if isinstance(start, Apply) and start.op == "maximum":
        moving = [side for side in start.args if not side.is_size]
        return moving[0] if len(moving) == 1 else start
    return start


def _upper_bound(length: Expr) -> Expr | None:
    """The least bound that is found when each clamp that shortens `length` takes either side."""
    clamps = [
        atom
        for atom in polynomials.atoms(length)
        if isinstance(atom, Apply)
        and not atom.is_size
        and (parts := polynomials.linear(length, atom))
        if (atom.op, parts[0]) in (("minimum", ONE), ("maximum", sub(0, 1)))
    ][:_MAX_CLAMPS]
    choices = itertools.product(*((atom, *map(build.as_index, atom.args)) for atom in clamps))
    longer = (rewrite([length], done=dict(zip(clamps, x, strict=True)))[0] for x in choices)
    bounds = filter(
        None, (_cell_length(x) or intervals.symbolic_bound(x, upper=True) for x in longer)
    )
    return min(bounds, key=lambda x: intervals.interval(x)[1], default=None)


def _cell_length(length: Expr) -> Expr | None:
    """A bound on a difference such as `(i + 1) * n // m - i * n // m`, in which `i` cancels."""
    divisors: dict[Expr, int] = {
        atom: atom.args[1].value
        for atom in polynomials.atoms(length)
        if isinstance(atom, Apply) and atom.op == "index_div" and isinstance(atom.args[1], Const)
    }
    if not divisors or length.reads:
        return None
    scale, terms = math.lcm(*divisors.values()), list[Expr]()
    for monomial, k in polynomials.terms(length).items():
        if len(monomial) == 1 and (divisor := divisors.get(monomial[0])):
            rounding = (divisor - 1) * (k < 0)
            terms.append(mul(sub(monomial[0].args[0], rounding), k * scale // divisor))
        else:
            terms.append(mul(*monomial, k * scale))
    return index.floordiv(total, const(scale)) if (total := add(*terms)).is_size else None


def speculated(expr: Expr, padded: Padding, guard: Callable[[Expr], Expr]) -> Expr:
    """`expr` over the padded ranges, safe to evaluate outside the true ones, with few masks.

    A load takes only those parts of the mask that add no variable to it. So the operands of a GEMM
    stay independent of each other's axes, and padding beyond a length still reads as zero.
    `guard` is applied to each load of floats that lacks a part, and to a dot product's factors.
    """

    def guarded(factor: Expr) -> Expr:
        if isinstance(factor, Apply) and factor.op == "mul":
            return build.apply("mul", *map(guarded, factor.args))
        is_padded = not factor.free.isdisjoint({*padded.over, *padded.blocks})
        is_load = isinstance(build.unwidened(factor), Load)
        return guard(factor) if is_padded and factor.reads and not is_load else factor

    def change(old: Expr, args: list[Expr]) -> Expr:
        match new := rebuild(old, args):
            case Load(source, position, mask):
                own = [part for part in build.conjuncts(inside) if part.free <= new.free]
                in_range = build.inside(position, source_of(new).shape)
                load = build.load(source, position, build.all_of([mask, in_range, *own]))
                is_partial = is_float(load.dtype) and len(own) < len(build.conjuncts(inside))
                if isinstance(load, Load) and is_partial and load.free & {*padded.over}:
                    return guard(load)
                return load
            case Reduce("add", over, Apply("mul") as term) if is_float(term.dtype):
                return build.reduce("add", over, guarded(term))
            case While():
                return build.started_if(new, inside)
            case Assert(holds, value, message):
                return build.asserted(
                    build.apply("or", build.apply("not", inside), holds), value, message
                )
        return new

    values = {old: new for old, new in padded.values.items() if old is not new}
    inside = build.all_of([padded.inside, padded.is_row])
    return rewrite(
        [expr], change, enter=lambda x: not x.free.isdisjoint(values), done=dict(values)
    )[0]


def is_checked(body: Expr) -> bool:
    """Whether each range of data-dependent length in `body` raises if it overruns an axis."""
    if not isinstance(body, Assert):
        return False
    always = walk(
        [body.holds], lambda x: () if isinstance(x, Apply) and x.op in ("and", "where") else x.args
    )
    failures = {
        build.apply("not", x) for x in always if x.dtype == BOOL and not isinstance(x, Fold)
    }
    checked = [x for x in loads(body.value) if failures.issuperset(build.conjuncts(x.mask))]
    ragged = (x for x in walk([body.value]) if isinstance(x, Var) and x.extent.reads)
    return all(_indices_along(var, checked) for var in ragged)


def masked_operands(gemm: Contraction, inside: Expr) -> list[Expr] | None:
    """A and B, each zero outside the parts of the mask that it has the axes for, if that is all."""
    parts, operands = build.conjuncts(inside), (gemm.a, gemm.b)
    own = [[part for part in parts if part.free <= x.free] for x in operands]
    if {*own[0], *own[1]} != {*parts}:
        return None
    return [masked(build.all_of(mask), x) for x, mask in zip(operands, own, strict=True)]
