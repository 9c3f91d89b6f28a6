"""Grouped GEMM: sorts rows by the operand that data chooses for them, and runs a GEMM per group.

    y[t, n] = add(x[t, k] * w[e[t], k, n] for k)    ->    for g: y[rows(g), n] = x[rows(g)] @ w[g]
    dw[e[t], k, n] += x[t, k] * dy[t, n]            ->    for g: dw[g] += x[rows(g)].T @ dy[rows(g)]

The groups partition the rows, so the first is always safe. The second reassociates a scatter's sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jitnet.compiler.analysis.grouped import Grouping, as_grouped, as_grouped_scatter
from jitnet.compiler.analysis.loops import asserts_in, inner_loops
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import ONE, TRUE, Expr, Load, const, variables
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.passes.tiling.loops import BlockLoop, over
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, product
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.compiler.target import CostModel

_SORTING = "it sorts rows by the operand that they choose"


def group_gemms(steps: Steps, cost_model: CostModel) -> Steps:
    """Replaces each launch that is a grouped GEMM by a loop over its groups."""
    if not cost_model.has_runtime_sizes:
        return steps
    return [new for step in steps for new in _grouped(step)]


def _grouped(step: Step) -> Iterator[Step]:
    if isinstance(step, HostLoop) or not (grouping := _match(step.kernel)):
        yield step
        return
    lengths = [row.extent for row in grouping.rows]
    number = index.variable(total := product(lengths))
    given = _at_row(grouping, number, grouping.key)
    # A key that is out of range reads zeros or raises, so all such rows form one more group.
    key = build.apply("where", build.inside([given], [grouping.groups]), given, grouping.groups)
    is_missed = key is not given
    for check in asserts_in(step.kernel) if step.kernel.sequential else ():  # which skips such rows
        key = build.asserted(_at_row(grouping, number, check.holds), key, check.message)
    keys, order = Temporary((total,), INT64), Temporary((total,), INT64)
    sorting = over([number], Store(order, (number,), build.load(keys, (number,))))
    yield Launch(over([number], Store(keys, (number,), key)), step.origins, _SORTING)
    yield Launch(replace(sorting, sequential=sorting.axes, sorts=True), step.origins, _SORTING)

    groups = BlockLoop(grouping.groups, step.origins)
    _add_group(groups, step, grouping, keys, order, groups.counter)
    yield groups.finish()
    if is_missed and not step.kernel.sequential:
        _add_group(rest := BlockLoop(ONE, step.origins), step, grouping, keys, order, None)
        yield rest.finish()


def _add_group(
    loop: BlockLoop, launch: Launch, grouping: Grouping, keys: Node, order: Node, group: Expr | None
) -> None:
    """Adds the launches for the rows of one `group`, or for those that are in none."""
    number = index.variable(total := keys.shape[0])

    def count(op: str) -> Expr:
        counts = build.apply(op, build.load(keys, (number,)), group or grouping.groups)
        return build.reduce("add", [number], build.cast(counts, INT64))

    start, size = (build.load(loop.stored((), count(op)), ()) for op in ("lt", "eq"))
    body = BlockLoop(loop.stored((), build.apply("minimum", size, ONE)), launch.origins)
    row = index.variable(body.size(size, total, index.ceildiv(total, grouping.groups.value)))
    for kernel in _kernels(
        launch.kernel, grouping, group, row, build.load(order, (add(start, row),))
    ):
        body.add(replace(launch, kernel=kernel))
    loop.add(body.finish())


def _match(kernel: Kernel) -> Grouping | None:
    if kernel.sequential:
        return as_grouped_scatter(kernel)
    match inner_loops(kernel):
        case [reduction] if reduction.free >= {*kernel.axes}:
            is_plain = all(x.mask is TRUE and not x.combine for x in kernel.stores)
            return as_grouped(reduction, kernel.axes) if is_plain else None
    return None


def _at_row(grouping: Grouping, number: Expr, root: Expr) -> Expr:
    rows = index.unravel(number, [row.extent for row in grouping.rows])
    return substitute([root], dict(zip(grouping.rows, rows, strict=True)))[0]


def _kernels(
    kernel: Kernel, grouping: Grouping, group: Expr | None, row: Expr, number: Expr
) -> list[Kernel]:
    """The kernels for one `group`, whose `row` is the row `number` of `kernel`."""
    others = tuple(axis for axis in kernel.axes if axis not in grouping.rows)
    if kernel.sequential and group:
        [store] = kernel.stores
        position = tuple(group if i is grouping.key else i for i in store.index)
        others = tuple(sorted(others, key=lambda x: [x in i.free for i in position], reverse=True))
        partial = Temporary(tuple(axis.extent for axis in others), store.value.dtype)
        total = build.reduce("add", [row], _at_row(grouping, number, store.value))
        adding = Store(store.target, position, build.load(partial, others), combine="add")
        return [over(others, Store(partial, others, total)), over(others, adding)]

    def chosen(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and old in grouping.loads:
            if group is None:
                return const(0, old.dtype)
            return build.load(
                old.source, tuple(group if i is grouping.key else i for i in old.index)
            )
        return rebuild(old, args)

    roots = rewrite(kernel.roots, chosen, enter=lambda x: x.reads)
    kernel = kernel.with_roots([_at_row(grouping, number, root) for root in roots])
    return [replace(kernel, axes=(*variables(row), *others))]
