"""A long scatter: every thread looks at all updates, and applies those that it owns.

A place has one owner, so its updates keep their order and need no atomics. A thread holds on to
the place that it updated last, so a run of updates to one place does not wait for memory.
"""

from __future__ import annotations

import math

from jitnet.backends.cuda import widths
from jitnet.backends.cuda.feeding import Span
from jitnet.backends.cuda.targets import PROCESSORS
from jitnet.backends.cuda.writer import ThreadWriter
from jitnet.backends.writing.accesses import combined
from jitnet.compiler import build, index, loops, polynomials
from jitnet.compiler.dtypes import BOOL
from jitnet.compiler.ir import Expr, Var, const, loads, serials
from jitnet.compiler.polynomials import add, mul
from jitnet.compiler.program import Kernel, Store
from jitnet.compiler.rewriting import substitute_where

_THREADS = 128
_AT_ONCE = 8  # updates whose loads are in flight together
_LONG = 64

_APPLYING = """\
for n in range({count}):
    if pick(owned, n):
        if pick(places, n) != place:
            if place >= 0:
                store({out}, place, held)
            place = pick(places, n)
            held = load({out}, place)
        held = {merged}"""


def schedule(kernel: Kernel) -> ThreadWriter | None:
    """The writer that holds the source; None unless the kernel is a long and simple scatter."""
    [store, *others], lines = kernel.stores, loops.rows_of(kernel)
    recurs = any(load.source == store.target for load in loads(*kernel.roots))
    if others or recurs or kernel.sorts or loops.inner_loops(kernel):
        return None
    if (updates := loops.points(kernel.ordered)) < _LONG:
        return None
    wanted = min(PROCESSORS * 256 // loops.points(lines), updates // (2 * _AT_ONCE))
    owner = Var(next(serials), const(1 << max(wanted, 1).bit_length() - 1))
    count = widths.vectors([owner, *lines])
    writer = ThreadWriter(kernel, _THREADS, index.covering(count, _THREADS))
    function, out = writer.function, writer.pointer(store.target)
    number = add(mul(writer.block, _THREADS), writer.thread)
    writer.leave_unless_below(number, count)
    line, row = writer.position("i", [owner, *lines], number), writer.row(_AT_ONCE)
    function.line(f"place, held = -1, {writer.value(const(0, store.value.dtype))}")
    step = Var(next(serials), index.covering(widths.vectors(kernel.ordered), _AT_ONCE))
    with writer.loop(step, function.fresh("step")):
        values, real = Span(kernel.ordered, mul(step, _AT_ONCE), _AT_ONCE).at(row)
        values |= line
        is_own = substitute_where(_is_owned(store.index[0], kernel, owner), values, real)
        writer.expect([is_own])
        own = function.assign("own", writer.value(is_own))
        with function.block(f"if maximum_lanes({own})"):
            # The value's range check counts even where the mask fails, so only its owner gates it.
            now = writer.bound(function.assign("now", writer.value(step)), step.extent)
            values, _ = Span(kernel.ordered, mul(now, _AT_ONCE), _AT_ONCE).at(row)
            gate = writer.tile("own", own, BOOL, like=row)
            formulas = {"places": store.index[0], "owned": store.mask, "updates": store.value}
            _apply(
                writer,
                store,
                {n: substitute_where(x, values | line, gate) for n, x in formulas.items()},
            )
    with function.block("if place >= 0"):
        function.line(f"store({out}, place, held)")
    return writer


def _apply(writer: ThreadWriter, store: Store, tiles: dict[str, Expr]) -> None:
    writer.expect(list(tiles.values()))
    for name, formula in tiles.items():
        writer.function.line(f"{name} = {writer.value(formula)}")
    merged = "pick(updates, n)"
    if store.combine:
        merged = combined(store.combine, "held", merged, store.value.dtype)
    out = writer.pointer(store.target)
    writer.function.lines(_APPLYING.format(count=_AT_ONCE, out=out, merged=merged))


def _is_owned(offset: Expr, kernel: Kernel, owner: Var) -> Expr:
    """Whether `owner` has the place `offset`, going by the part of it that differs along a line."""
    moving = {
        monomial: factor
        for monomial, factor in polynomials.terms(offset).items()
        if any(not atom.free.isdisjoint(kernel.ordered) for atom in monomial)
    }
    sizes = set.intersection(*({a for a in m if a.is_size} for m in moving)) if moving else ()
    unit = mul(math.gcd(*moving.values()) or 1, *sizes)
    key = polynomials.divide(polynomials.from_terms(moving), unit)[0]
    return build.apply("eq", build.apply("and", key, polynomials.sub(owner.extent, 1)), owner)
