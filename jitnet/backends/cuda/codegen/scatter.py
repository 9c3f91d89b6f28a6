"""The owner-computes scatter: each owner scans all updates, and applies those to its own targets.

A target has one owner, so its updates keep their order and need no atomics. Where whole rows are
scattered, as in an embedding's gradient, the lanes of a warp share the scan.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnet.backends.codegen.accesses import combine_text
from jitnet.backends.codegen.source import parenthesized
from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileRange
from jitnet.backends.cuda.targets import WARP, Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.loops import asserts_in
from jitnet.compiler.analysis.scatters import is_scatter
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import ZERO, Expr, Var, const, serials
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.hoist_checks import without_asserts
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where

_THREADS = 128
_AT_ONCE = 8  # updates whose loads are in flight together
_LONG, _ENOUGH = 64, 256  # the fewest updates, and the threads that fill an SM
_OCCUPANCY = 4  # low, or ptxas saves registers by serializing the loads

# A thread keeps its last target in a register, so repeated updates do not wait for memory.
_APPLYING = """\
for n in range({count}):
    if extract_row(owned, n):
        if extract_row(offsets, n) != offset:
            if offset >= 0:
                store({out}, offset, held)
            offset = extract_row(offsets, n)
            held = load({out}, offset)
        held = {merged}"""
_NEXT_ROW = f"pending = {{}}\nrow = group_maximum(pending, {WARP}, 1)"
# Ballots, with a bit per update. With one mask for both its load and its use, each load in flight
# would hold one of the seven predicate registers.
_CHOOSING = f"""\
chosen = group_add(shl(u32(pending == row), u32({{lane}})), {WARP}, 1)
others = group_add(shl(u32(pending != row), u32({{lane}})), {WARP}, 1)"""
_BIT = "shr({}, u32(n)) & u32(1) != u32(0)"


def schedule(kernel: Kernel, target: Target) -> CudaEmitter | None:
    """Emits the kernel, or returns None unless it is a single scatter of many updates."""
    if not is_scatter(kernel) or kernel.ragged or loops.inner_loops(kernel):
        return None
    columns = loops.row_axes(kernel)
    if (updates := loops.trip_count(kernel.sequential)) < _LONG:
        return None
    threads = OPTIONS.full_grid or target.sm_count * _ENOUGH
    wanted = min(threads // loops.trip_count(columns), updates // (2 * _AT_ONCE))
    if not wanted:  # the columns alone fill the GPU
        return None
    owner = Var(next(serials), const(floor_power_of_two(wanted)))
    by_rows = loops.trip_count(columns) >= WARP and _moves_rows(kernel, columns)
    return (_by_warps if by_rows else _by_threads)(kernel, owner, columns)


def _moves_rows(kernel: Kernel, columns: Sequence[Var]) -> bool:
    """Whether an update's row, mask and bounds checks are the same in every column."""
    [store] = kernel.stores
    shared = [store.mask, *(check.holds for check in asserts_in(kernel))]
    along = _row_and_column(store, columns)[1]
    is_uniform = all(x.free.isdisjoint(columns) for x in shared)
    return is_uniform and along.free.isdisjoint(kernel.sequential)


def _row_and_column(store: Store, columns: Sequence[Var]) -> tuple[Expr, Expr]:
    """Splits the store's offset into that of column zero, and the rest."""
    [row] = substitute(store.index, dict.fromkeys(columns, ZERO))
    return row, sub(store.index[0], row)


def _by_warps(kernel: Kernel, owner: Var, columns: Sequence[Var]) -> CudaEmitter:
    """Each lane of a warp inspects one update. Then all apply them, one target row at a time."""
    [store], width = without_asserts(kernel).stores, coalescing.vectors(columns)
    shape = owner.extent, index.ceildiv(width, WARP), const(WARP)
    count = polynomials.product(shape)
    emitter, number = CudaEmitter.flat(kernel, _THREADS, count)
    emitter.settings["OCCUPANCY"] = _OCCUPANCY
    function = emitter.function
    digits = zip(index.unravel(emitter.named("i", number, count), shape), shape, strict=True)
    own, warp, lane = (emitter.named("i", digit, length) for digit, length in digits)
    line, (row, column) = add(mul(warp, WARP), lane), _row_and_column(store, columns)
    pending, is_real = _pending(kernel, store, row, owner), index.at_least(sub(width, 1), line)
    with emitter.steps(index.ceildiv(coalescing.vectors(kernel.sequential), WARP)) as step:
        updates = TileRange(kernel.sequential, mul(step, WARP), WARP)
        values, real = updates.at(lane)
        emitter.expect([pending := substitute_where(pending, values | {owner: own}, real)])
        function.lines(_NEXT_ROW.format(emitter.value(pending)))
        with function.block("while row > 0"):
            function.lines(_CHOOSING.format(lane=emitter.value(lane)))
            with emitter.only_if(is_real):
                at = emitter.position("j", columns, index.minimum(line, sub(width, 1)))
                _apply_chosen(emitter, store, updates, at, substitute([column], at)[0])
            function.lines(_NEXT_ROW.format("where(pending == row, 0, pending)"))
    return emitter


def _pending(kernel: Kernel, store: Store, row: Expr, owner: Var) -> Expr:
    """The offset of an update's row plus one if `owner` applies it, and else zero."""
    wanted = build.all_of([store.mask, _is_owned(row, kernel, owner)])
    pending = build.apply("where", wanted, add(row, 1), ZERO)
    for check in asserts_in(kernel):
        pending = build.asserted(check.holds, pending, check.message)
    return pending


def _apply_chosen(
    emitter: CudaEmitter, store: Store, updates: TileRange, line: dict[Expr, Expr], column: Expr
) -> None:
    """Updates one row. Unchosen updates load update 0, so that no branch separates the loads."""
    function, out = emitter.function, emitter.pointer(store.target)
    function.line(f"offset = row - 1 + {parenthesized(emitter.value(column))}")
    function.line(f"held = load({out}, offset)")
    with function.block(f"for n in range({WARP})"):
        name = function.assign("k", f"where({_BIT.format('chosen')}, n, 0)")
        number = emitter.bound(name, const(WARP))
        emitter.expect(update := substitute([store.value], updates.at(number)[0] | line))
        merged = _merged(store, emitter.value(*update))
        function.line(f"held = where({_BIT.format('others')}, held, {merged})")
    function.line(f"store({out}, offset, held)")


def _by_threads(kernel: Kernel, owner: Var, columns: Sequence[Var]) -> CudaEmitter:
    """Each thread inspects all updates, `_AT_ONCE` at a time."""
    [store], count = kernel.stores, coalescing.vectors([owner, *columns])
    emitter, number = CudaEmitter.flat(kernel, _THREADS, count)
    function, out = emitter.function, emitter.pointer(store.target)
    line, row = emitter.position("i", [owner, *columns], number), emitter.row(_AT_ONCE)
    function.line(f"offset, held = -1, {emitter.value(const(0, store.value.dtype))}")
    with emitter.steps(index.ceildiv(coalescing.vectors(kernel.sequential), _AT_ONCE)) as step:
        values, real = TileRange(kernel.sequential, mul(step, _AT_ONCE), _AT_ONCE).at(row)
        values |= line
        is_own = substitute_where(_is_owned(store.index[0], kernel, owner), values, real)
        emitter.expect([is_own])
        own = function.assign("own", emitter.value(is_own))
        with function.block(f"if maximum_lanes({own})"):
            # The value's bounds check applies even where masked off, so guard by ownership alone.
            now = emitter.bound(function.assign("now", emitter.value(step)), step.extent)
            values, _ = TileRange(kernel.sequential, mul(now, _AT_ONCE), _AT_ONCE).at(row)
            guard = emitter.tile(None, own, BOOL, like=row)
            formulas = {"offsets": store.index[0], "owned": store.mask, "updates": store.value}
            tiles = {n: substitute_where(x, values | line, guard) for n, x in formulas.items()}
            emitter.expect(list(tiles.values()))
            for name, formula in tiles.items():
                function.line(f"{name} = {emitter.value(formula)}")
            merged = _merged(store, "extract_row(updates, n)")
            function.lines(_APPLYING.format(count=_AT_ONCE, out=out, merged=merged))
    with function.block("if offset >= 0"):
        function.line(f"store({out}, offset, held)")
    return emitter


def _merged(store: Store, update: str) -> str:
    combine = store.combine
    return combine_text(combine, "held", update, store.value.dtype) if combine else update


def _is_owned(offset: Expr, kernel: Kernel, owner: Var) -> Expr:
    """Whether `owner` owns `offset`, by the low bits of the part that varies between updates."""
    moving = {
        monomial: k
        for monomial, k in polynomials.terms(offset).items()
        if any(not atom.free.isdisjoint(kernel.sequential) for atom in monomial)
    }
    sizes = set.intersection(*({a for a in m if a.is_size} for m in moving)) if moving else ()
    unit = mul(math.gcd(*moving.values()) or 1, *sizes)
    key = polynomials.divide(polynomials.from_terms(moving), unit)[0]
    return build.apply("eq", build.apply("and", key, sub(owner.extent, 1)), owner)
