"""Reduces rows that are interleaved in memory, as a channels-last group norm's are, by columns.

    s[g] = add(x[p, 4 * g + c] for p, c < 4)
    ->  t[j] = add(x[p, j] for p)
        s[g] = add(t[4 * g + c] for c < 4)

A row by itself would use a few elements of each cache line, in each of its passes.
"""

from __future__ import annotations

from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, Reduce, Var, loads
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.layout.split_k import split_reduction
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_LINE = 16  # elements in a cache line


def reduce_by_columns(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Applies on the CPU, if every inner loop is such a reduction."""
    if layouts.cost_model.is_simt or kernel.pattern or kernel.is_flash or kernel.sequential:
        return None
    loops = {loop: _interleaving(loop, kernel, layouts) for loop in inner_loops(kernel)}
    if not (loops and all(loops.values())):
        return None
    pieces: list[Piece] = []
    done: dict[Expr, Expr] = {}
    for loop, found in loops.items():
        [reduction], rows = rewrite([loop], done=done), [x for x in kernel.axes if x in loop.free]
        assert found and isinstance(reduction, Reduce)
        *stages, done[loop] = _in_stages(reduction, rows, *found)
        reason = "its rows are interleaved in memory"
        pieces += (Piece(stage, reason, resume_at=split_reduction) for stage in stages)
    return [*pieces, Piece(kernel.with_roots(rewrite(kernel.roots, done=done)))]


def _interleaving(loop: Expr, kernel: Kernel, layouts: Layouts) -> tuple[Var, Var] | None:
    """The axis of the rows and the short reduced loop, which together run through memory."""
    if not (isinstance(loop, Reduce) and loop.free <= {*kernel.axes}):
        return None
    load = max(loads(loop), key=lambda x: len(x.free), default=None)
    if load is None or not all(var.extent.is_size for var in loop.over):
        return None
    steps = {step: var for var, step in layouts.distances(load.source, load.index).items()}
    match steps.get(1):
        case Var(extent=Const(value=length)) as run if run in loop.over and length <= _LINE:
            row, runs = steps.get(length), trip_count(loop.over) // length
            is_long = runs > 1 and 4 * _LINE * runs >= OPTIONS.min_reordered
            return (row, run) if isinstance(row, Var) and row in loop.free and is_long else None
    return None


def _in_stages(
    reduction: Reduce, rows: list[Var], row: Var, run: Var
) -> tuple[Kernel, Kernel, Expr]:
    """The kernels for the columns and for the rows, and the load of the result."""
    column = index.variable(mul(row.extent, run.extent))
    assert isinstance(column, Var)
    parts: dict[Expr, Expr] = {row: index.floordiv(column, run.extent)}
    parts[run] = index.mod(column, run.extent)
    outer, others = [x for x in rows if x is not row], [x for x in reduction.over if x is not run]
    sums = build.reduce(reduction.op, others, *substitute([reduction.body], parts))
    columns = Temporary(tuple(x.extent for x in (*outer, column)), reduction.dtype)
    totals = Temporary(tuple(x.extent for x in rows), reduction.dtype)
    part = Load(columns, (*outer, add(mul(row, run.extent), run)), TRUE)
    return (
        Kernel((*outer, column), (Store(columns, (*outer, column), sums),)),
        Kernel(tuple(rows), (Store(totals, tuple(rows), build.reduce(reduction.op, [run], part)),)),
        Load(totals, tuple(rows), TRUE),
    )
