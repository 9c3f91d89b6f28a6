"""Balances a ragged reduction across a GPU: long rows have their whole chunks reduced first.

    y[i] = add(f(i, k) for k < n[i])
    ->  t[c] = add(f(row[c], first[c] + k) for k < 128)
        y[i] = add(t[c] for c in chunks(i)) + add(f(i, k) for 128 * len(chunks(i)) <= k < n[i])

An inner loop of f, such as an edge's dot product, is computed before that, for all terms at once.
There is room for as many terms as ranges that do not overlap can have. Any more stay in their row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.compiler.analysis.loops import bound_by, inner_loops, loops_in, trip_count
from jitnet.compiler.analysis.scatters import MANY_TERMS
from jitnet.compiler.ir.expr import ONE, Expr, Reduce, Var, const, loads
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches
from jitnet.compiler.passes.parallel.primitives import Numbering
from jitnet.compiler.passes.parallel.ragged import spanned
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate

_MIN_STAGED = 16  # steps of an inner loop; and the most values that a term may store
_WIDE = 256  # columns, beyond which chunks grow so that their results take no more memory


def balance_ragged_reductions(steps: Steps) -> Steps:
    """Splits each reduction over a range from data, if that steps through a long operand."""
    return expand_launches(_balanced, expand_launches(_with_staged_terms, steps))


def _ragged_reductions(kernel: Kernel) -> dict[Reduce, Expr]:
    """Those to balance, each with the terms that there is room for. Inner ones come first."""
    found = {}
    for loop in () if kernel.sequential else inner_loops(kernel):
        if isinstance(loop, Reduce) and loop.free <= {*kernel.axes} and loop.over[0].extent.reads:
            sizes = (spanned(load, loop.over[:1]) for load in loads(loop))
            size = max(sizes, key=lambda size: estimate(size, symbol=MANY_TERMS))
            is_long = estimate(size, symbol=MANY_TERMS) >= OPTIONS.min_parallel_updates
            if is_long and all(var.extent.is_size for var in loop.over[1:]):
                found[loop] = mul(size, index.minimum(product(x.extent for x in kernel.axes), ONE))
    return found


def _with_staged_terms(launch: Launch) -> list[Step] | None:
    kernel, launches = launch.kernel, LaunchBuilder(launch.origins, "a ragged reduction reads it")
    done: dict[Expr, Expr] = {}
    for reduction, room in _ragged_reductions(kernel).items():
        var = reduction.over[0]
        rows = [axis for axis in kernel.axes if axis in var.extent.free]
        for loop in loops_in(reduction.body):
            columns = [axis for axis in kernel.axes if axis in loop.free and axis not in rows]
            is_term = var in loop.free and loop.free <= {var, *kernel.axes} and loop not in done
            if isinstance(loop, Reduce) and is_term and _is_worth_staging(loop, columns):
                [new] = rewrite([loop], done=dict(done))
                done[loop] = _staged(new, var, rows, columns, room, launches)
    staged = kernel.with_roots(rewrite(kernel.roots, done=dict(done)))
    return [*launches.steps, replace(launch, kernel=staged)] if done else None


def _is_worth_staging(loop: Reduce, columns: Sequence[Var]) -> bool:
    is_rectangular = all(var.extent.is_size for x in loops_in(loop) for var in bound_by(x))
    return is_rectangular and trip_count(columns) <= _MIN_STAGED <= trip_count(loop.over)


def _staged(
    loop: Expr, var: Var, rows: list[Var], columns: list[Var], room: Expr, launches: LaunchBuilder
) -> Expr:
    """`loop` for the term `var`: from a buffer, or by itself where that has no room."""
    assert isinstance(loop, Reduce)
    terms, slot = Numbering(launches, rows, var.extent), index.variable(room)
    row, step = terms.owner(launches, slot, slot)
    exists = index.at_least(terms.total, add(slot, 1))
    values = launches.stored((slot, *columns), substitute_where(loop, row | {var: step}, exists))
    is_stored = index.at_least(room, add(number := add(terms.start(index.ravel(rows)), var), 1))
    first = index.variable(masked(build.apply("not", is_stored), loop.over[0].extent))
    [body] = substitute([loop.body], {loop.over[0]: first})
    own = build.reduce(loop.op, [first, *loop.over[1:]], body)
    return build.apply("where", is_stored, build.load(values, (number, *columns), is_stored), own)


def _balanced(launch: Launch) -> list[Step] | None:
    kernel = launch.kernel
    if not (pending := _ragged_reductions(kernel)):
        return None
    launches = LaunchBuilder(launch.origins, "it reduces the long rows of a ragged range in chunks")
    done: dict[Expr, Expr] = {}
    nested = {x for reduction in pending for x in loops_in(reduction) if x is not reduction}
    for old, room in pending.items():  # each comes after those inside it
        [reduction] = rewrite([old], done=dict(done))
        assert isinstance(reduction, Reduce)
        done[old] = _in_chunks(reduction, room, kernel, launches)
        if old in nested:  # the other's chunks read its result
            axes = tuple(axis for axis in kernel.axes if axis in old.free)
            done[old] = build.load(launches.stored(axes, done[old]), axes)
    launches.add(replace(launch, kernel=kernel.with_roots(rewrite(kernel.roots, done=done))))
    return launches.steps


def _in_chunks(reduction: Reduce, room: Expr, kernel: Kernel, launches: LaunchBuilder) -> Expr:
    var, *others = reduction.over
    rows = [axis for axis in kernel.axes if axis in var.extent.free]
    columns = [axis for axis in kernel.axes if axis in reduction.free and axis not in rows]
    size = OPTIONS.ragged_chunk * -(-trip_count(columns) // _WIDE)
    room = index.ceildiv(room, size)
    chunks = Numbering(launches, rows, index.floordiv(var.extent, const(size)))

    def reduced(first: Expr, count: Expr, at: dict[Expr, Expr]) -> Expr:
        step = index.variable(count)
        [body] = substitute([reduction.body], at | {var: add(first, step)})
        return build.reduce(reduction.op, [step, *others], body)

    number = index.variable(room)
    exists = index.at_least(chunks.total, add(number, 1))
    row, within = chunks.owner(launches, number, number)
    partials = launches.stored(
        (number, *columns), reduced(mul(within, size), masked(exists, const(size)), row)
    )
    own = index.ravel(rows)
    start, stop = (index.minimum(chunks.start(x), room) for x in (own, add(own, 1)))
    chunk, first = index.variable(sub(stop, start)), mul(sub(stop, start), size)
    whole = build.reduce(reduction.op, [chunk], build.load(partials, (add(start, chunk), *columns)))
    return build.apply(reduction.op, whole, reduced(first, sub(var.extent, first), {}))
