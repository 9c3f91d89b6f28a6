"""Grouped GEMM: sorts rows by the operand that data chooses for them, and runs a GEMM per group.

    y[t, n] = add(x[t, k] * w[e[t], k, n] for k)    ->    for g: y[rows(g), n] = x[rows(g)] @ w[g]
    dw[e[t], k, n] += x[t, k] * dy[t, n]            ->    for g: dw[g] += x[rows(g)].T @ dy[rows(g)]

The groups partition the rows, so the first is always safe. The second reassociates a scatter's sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from jitnet.compiler.analysis.grouped import SORTING, Grouping, match_grouped
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import ONE, TRUE, Expr, variables
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps, Store
from jitnet.compiler.passes.launch_builder import LaunchBuilder, over
from jitnet.compiler.passes.tiling.loops import BlockLoop
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.target import CostModel


def group_gemms(steps: Steps, cost_model: CostModel) -> Steps:
    """Replaces each launch that is a grouped GEMM by a loop over its groups."""
    if not cost_model.has_runtime_sizes:
        return steps
    return [new for step in steps for new in _grouped(step)]


def _grouped(step: Step) -> Iterator[Step]:
    if isinstance(step, HostLoop) or not (grouping := match_grouped(step.kernel)):
        yield step
        return
    number, sorting = index.variable(grouping.height), LaunchBuilder(step.origins, SORTING)
    keys = sorting.stored([number], grouping.group_of(number, step.kernel))
    order = sorting.argsorted([number], build.load(keys, (number,)))
    yield from sorting.steps

    groups = BlockLoop(grouping.groups, step.origins)
    _add_group(groups, step, grouping, keys, order, groups.counter)
    yield groups.finish()
    if grouping.is_valid is not TRUE and not step.kernel.sequential:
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
        total = build.reduce("add", [row], grouping.at_row(number, store.value))
        adding = Store(store.target, position, build.load(partial, others), combine="add")
        return [over(others, Store(partial, others, total)), over(others, adding)]

    roots = grouping.with_operand(group, kernel.roots)
    kernel = kernel.with_roots([grouping.at_row(number, root) for root in roots])
    return [replace(kernel, axes=(*variables(row), *others))]
