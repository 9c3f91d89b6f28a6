"""Balances a ragged reduction across a GPU: long rows have their whole chunks reduced first.

    y[i] = add(f(i, k) for k < n[i])
    ->  t[c] = add(f(row[c], first[c] + k) for k < 256)
        y[i] = add(t[c] for c in chunks(i)) + add(f(i, k) for 256 * len(chunks(i)) <= k < n[i])

There is room for as many chunks as ranges that do not overlap can have. Any more stay in their row.
"""

from __future__ import annotations

from dataclasses import replace

from jitnet.compiler.analysis.attention import loops_in
from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.ir.expr import ONE, ZERO, Expr, Reduce, const, loads
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches
from jitnet.compiler.passes.parallel.ragged import Numbering, spanned
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

_LONG_SYMBOL = 1 << 16  # an edge count, of which a short one loses only a few launches


def balance_ragged_reductions(steps: Steps) -> Steps:
    """Splits each reduction over a range from data, if that steps through a long operand."""
    return expand_launches(_balanced, steps)


def _balanced(launch: Launch) -> list[Step] | None:
    kernel = launch.kernel
    pending = {x: room for x in inner_loops(kernel) if (room := _room(x, kernel))}
    if kernel.sequential or not pending:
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


def _room(loop: Expr, kernel: Kernel) -> Expr | None:
    """The most chunks to reduce first, or None if `loop` is not to be split."""
    if not (isinstance(loop, Reduce) and loop.free <= {*kernel.axes}):
        return None
    var, *others = loop.over
    if not (var.extent.reads and all(x.extent.is_size for x in others)):
        return None
    sizes = (spanned(load, [var]) for load in loads(loop))
    size = max(sizes, key=lambda size: estimate(size, symbol=_LONG_SYMBOL))
    has_rows = index.minimum(product(axis.extent for axis in kernel.axes), ONE)
    room = mul(index.floordiv(size, const(OPTIONS.ragged_chunk)), has_rows)
    is_long = estimate(size, symbol=_LONG_SYMBOL) >= OPTIONS.min_parallel_updates
    return room if is_long and room is not ZERO else None


def _in_chunks(reduction: Reduce, room: Expr, kernel: Kernel, launches: LaunchBuilder) -> Expr:
    size, (var, *others) = OPTIONS.ragged_chunk, reduction.over
    rows = [axis for axis in kernel.axes if axis in var.extent.free]
    columns = [axis for axis in kernel.axes if axis in reduction.free and axis not in rows]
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
