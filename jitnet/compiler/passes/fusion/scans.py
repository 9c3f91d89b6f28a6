"""Runs a large scan inside the reductions that read it, so that its states are never stored.

    h[t, n] = f(h[t - 1, n]); y[t] = add(h[t, n] for n < 64)
    ->  for t, m < 4: (h0, .., h15) = f(h0, .., h15); p[t, m] = h0 + .. + h15
        y[t] = add(p[t, m] for m < 4)

A reduced axis is unrolled, so those states stay in registers. Reductions along different axes each
get their own copy of the scan. It applies if nothing else reads the states, and it reassociates.
A short scan whose readers name each step, as such a copy does, is unrolled inside them instead.
On a GPU, a scan whose only reader is pointwise takes that as its epilogue.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.analysis.recurrence import states_of
from jitnet.compiler.ir.expr import (
    TRUE,
    Carry,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    const,
    loads,
    serials,
)
from jitnet.compiler.ir.graph import Node, Shape, Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps, Store
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.fusion.lower import states_before
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.passes.tiling.regions import as_step, is_large, nodes_of, size_of, written_by
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.target import CostModel

_MIN_UNROLL, _MAX_UNROLL = 4, 16
_MAX_UNROLLED = 512  # expressions; compile time grows with them
_MAX_COPIES = 2
_REASON = "it is a scan, fused with the reductions that read it"


def fuse_scans(steps: Steps, outputs: Collection[Node], cost_model: CostModel) -> Steps:
    """Fuses each scan whose states exceed the cache, from the last to the first."""
    for launch in [x for x in reversed(steps) if isinstance(x, Launch)]:
        kernel = launch.kernel
        is_simple = len(kernel.sequential) == 1 and not (kernel.ragged or loops.inner_loops(kernel))
        if is_simple and any(map(is_large, states := written_by([launch]))):
            is_private = loops.is_recurrent(kernel) and states.isdisjoint(outputs)
            if is_private:
                fused = _fused(steps, launch, cost_model) or _recomputed(steps, launch)
                steps = fused or (cost_model.is_simt and _with_epilogue(steps, launch)) or steps
    return steps


class _Reader(NamedTuple):
    """A reduction that loads the states at `position`, and only there."""

    reduction: Reduce
    position: tuple[Expr, ...]
    term: Expr
    """Its body, in terms of the scan's axes and of the states before a step."""
    reduced: dict[Var, Var]
    """For each axis of the scan that it reduces, its own variable."""


@dataclass
class _Copy:
    """A copy of the scan, with `axis` unrolled. It runs just before the step `number`."""

    axis: Var
    number: int
    readers: list[_Reader] = field(default_factory=list)


def _fused(steps: Steps, launch: Launch, cost_model: CostModel) -> list[Step] | None:
    scan, copies = _Scan(launch.kernel), list[_Copy]()
    for number, step in enumerate(steps):
        if step is launch or scan.nodes.isdisjoint(nodes_of([step])):
            continue
        if not (isinstance(step, Launch) and (readers := scan.readers_in(step.kernel))):
            return None
        for reader in readers:
            usable = (x for x in copies if _is_ready(reader.term, steps[x.number : number]))
            if not (copy := next((x for x in usable if x.axis in reader.reduced), None)):
                copies.append(copy := _Copy(max(reader.reduced, key=scan.preference), number))
            copy.readers.append(reader)
    # Copies may round differently, and the readers of a maximum compare the states with it.
    are_sums = all(reader.reduction.op == "add" for x in copies for reader in x.readers)
    if len(copies) > (_MAX_COPIES if are_sums else 1):
        return None
    if not all(scan.is_worth_unrolling(copy, cost_model) for copy in copies):
        return None
    return list(_with_copies(steps, launch, scan, copies))


def _recomputed(steps: Steps, launch: Launch) -> list[Step] | None:
    """Unrolls a short scan inside the launches that read its states, if they name each step."""
    scan, copies, found = _Scan(launch.kernel), 0, list[Step]()
    for step in (x for x in steps if x is not launch):
        if not scan.nodes.isdisjoint(nodes_of([step])):
            if not (isinstance(step, Launch) and (rows := scan.rows_in(step.kernel))):
                return None
            copies += len(rows)
            done = {load: value for row in rows for load, value in scan.values_of(row).items()}
            roots = rewrite(step.kernel.roots, done=done)
            step = replace(step, kernel=step.kernel.with_roots(roots))
        found.append(step)
    return found if copies <= _MAX_COPIES else None


def _with_epilogue(steps: Steps, launch: Launch) -> list[Step] | None:
    """Moves the scan into its only reader, if that is cheap and pointwise, like a cast or flip."""
    kernel, scan = launch.kernel, _Scan(launch.kernel)
    match [x for x in steps if x is not launch and not scan.nodes.isdisjoint(nodes_of([x]))]:
        case [Launch() as reader] if stores := scan.as_epilogue(reader.kernel):
            origins = tuple(dict.fromkeys((*launch.origins, *reader.origins)))
            fused = Launch(replace(kernel, stores=kernel.stores + stores), origins, reader.reason)
            return [fused if x is reader else x for x in steps if x is not launch]
    return None


def _is_ready(term: Expr, between: Steps) -> bool:
    """Whether `term` can be computed ahead of the steps `between`."""
    is_straight = all(isinstance(step, Launch) for step in between)
    return is_straight and written_by(between).isdisjoint(map(source_of, loads(term)))


def _with_copies(
    steps: Steps, launch: Launch, scan: _Scan, copies: Sequence[_Copy]
) -> Iterator[Step]:
    done: dict[Expr, Expr] = {}
    for number, step in enumerate(steps):
        for copy in (x for x in copies if x.number == number):
            kernel, rest = scan.unrolled(copy)
            done |= rest
            yield Launch(kernel, launch.origins, _REASON)
        if isinstance(step, Launch) and not done.keys().isdisjoint(loops.inner_loops(step.kernel)):
            roots = rewrite(step.kernel.roots, done=dict(done))
            yield replace(step, kernel=step.kernel.with_roots(roots))
        elif step is not launch:
            yield step


class _Scan:
    def __init__(self, kernel: Kernel) -> None:
        self._axes, [self._along], self._states = kernel.axes, kernel.sequential, states_of(kernel)
        self._position = kernel.stores[0].index
        carries: dict[Expr, Expr] = {x.before: x.carry for x in self._states}
        values = rewrite((store.value for store in kernel.stores), done=carries)
        self._values = dict(zip((store.target for store in kernel.stores), values, strict=True))
        self._stored = {store.target: store.value for store in kernel.stores}
        self.nodes = self._values.keys()

    def readers_in(self, kernel: Kernel) -> list[_Reader]:
        """The reductions through which `kernel` reads the states; none if it has other reads."""
        readers = [x for loop in loops.inner_loops(kernel) if (x := self._as_reader(loop))]
        others = rewrite(kernel.roots, done={x.reduction: x.term for x in readers})
        is_all = self.nodes.isdisjoint(x.source for x in loads(*others, *self._values.values()))
        return readers if is_all and not kernel.sequential else []

    def rows_in(self, kernel: Kernel) -> list[list[Load]]:
        """The loads of the states by their row, if the scan is short and each names its step."""
        along, rows = self._position.index(self._along), dict[Shape, list[Load]]()
        size = sum(x.reads for x in loops.subexpressions(x.update for x in self._states))
        if kernel.sequential or size * size_of(self._along.extent) > _MAX_UNROLLED:
            return []
        for load in (x for x in loads(*kernel.roots) if x.source in self.nodes):
            is_pointwise = load.free == {*kernel.axes} and load.mask is TRUE
            if not (is_pointwise and isinstance(load.index[along], Const)):
                return []
            rows.setdefault((*load.index[:along], *load.index[along + 1 :]), []).append(load)
        return [*rows.values()]

    def values_of(self, row: Sequence[Load]) -> dict[Expr, Expr]:
        """The formula of each of the loads of one row."""
        along, found = self._position.index(self._along), dict[Expr, Expr]()
        at = dict(zip(self._position, row[0].index, strict=True))
        states = substitute((x.initial for x in self._states), at | {self._along: const(0)})
        for step in map(const, range(1 + max(size_of(x.index[along]) for x in row))):
            at |= zip((x.carry for x in self._states), states, strict=True)
            at[self._along] = step
            for load in (x for x in row if x.index[along] is step):
                [found[load]] = substitute([self._values[load.source]], at)
            states = substitute((x.update for x in self._states), at)
        return found

    def as_epilogue(self, kernel: Kernel) -> tuple[Store, ...]:
        """The stores of a pointwise `kernel` in terms of the scan's axes and of its new states."""
        is_cheap = not any(map(loops.is_costly, loops.subexpressions(kernel.roots)))
        is_plain = all(x.mask is TRUE and not x.combine for x in kernel.stores)
        if kernel.sequential or loops.inner_loops(kernel) or not (is_cheap and is_plain):
            return ()
        found = [x for x in loads(*kernel.roots) if x.source in self.nodes]
        if not (mapped := self._mapped(found)) or Counter(mapped[0].values()) != Counter(
            kernel.axes
        ):
            return ()
        values = mapped[1] | {x: self._stored[x.source] for x in found}
        return kernel.with_roots(rewrite(kernel.roots, done=values)).stores

    def _mapped(self, found: Sequence[Load]) -> tuple[dict[Var, Var], dict[Expr, Expr]] | None:
        """If `found` all load one element of the states, with a variable for each axis: that
        variable by the axis, and the value of each variable."""
        if not found or any((x.index, x.mask) != (found[0].index, TRUE) for x in found):
            return None
        own, values = dict[Var, Var](), dict[Expr, Expr]()
        for axis, position in zip(self._position, found[0].index, strict=True):
            if isinstance(axis, Var):
                step = as_step(position)
                if not step or step.offset or step.var.extent is not axis.extent:
                    return None
                own[axis] = step.var
                values[step.var] = sub(axis.extent, add(axis, 1)) if step.is_reversed else axis
        return own, values

    def _as_reader(self, loop: Expr) -> _Reader | None:
        found = [x for x in loads(loop) if x.source in self.nodes]
        if (
            not isinstance(loop, Reduce)
            or loops_in(loop.body)
            or not (mapped := self._mapped(found))
        ):
            return None
        own, values = mapped[0], mapped[1] | {x: self._values[x.source] for x in found}
        reduced = {axis: var for axis, var in own.items() if var in loop.over}
        if not reduced or len(loop.body.free) != len(own) or loop.body.free != {*own.values()}:
            return None
        return _Reader(loop, found[0].index, rewrite([loop.body], done=values)[0], reduced)

    def preference(self, axis: Var) -> tuple[int, bool, bool]:
        """Highest for the best axis to unroll: a long one that leaves the vectors contiguous."""
        length = min(size_of(axis.extent), _MAX_UNROLL)
        return length, axis is not self._axes[-1], axis is not self._along

    def _roots(self, copy: _Copy) -> list[Expr]:
        return [*(x.update for x in self._states), *(x.term for x in copy.readers)]

    def _count(self, copy: _Copy) -> int:
        """The iterations to unroll, which divide the axis if they can."""
        size = sum(part.reads for part in loops.subexpressions(self._roots(copy)))
        most = min(size_of(copy.axis.extent), _MAX_UNROLL, _MAX_UNROLLED // size)
        counts = range(most, most // 2, -1)
        return next((n for n in counts if index.is_multiple(copy.axis.extent, n)), most)

    def is_worth_unrolling(self, copy: _Copy, cost_model: CostModel) -> bool:
        """Whether another axis fills a vector. A CPU tiles a scan that has a large operand."""
        others = [axis for axis in self._axes if axis not in (copy.axis, self._along)]
        if not others or size_of(others[-1].extent) < OPTIONS.block_rows // 4:
            return False

        def is_slow(load: Load) -> bool:
            is_streamed = {self._along, others[-1]} <= load.free
            is_strided = is_streamed and any(copy.axis in x.free for x in load.index[-1:])
            return is_strided or load.free >= {*self._axes}

        has_slow_loads = any(map(is_slow, loads(*self._roots(copy))))
        return self._count(copy) >= _MIN_UNROLL and (cost_model.is_simt or not has_slow_loads)

    def unrolled(self, copy: _Copy) -> tuple[Kernel, dict[Expr, Expr]]:
        """The copy's kernel, and what replaces each of its reductions."""
        count, axis = self._count(copy), copy.axis
        coarse = index.variable(index.ceildiv(axis.extent, count))
        initial: dict[Expr, Expr] = {}
        updates: list[Expr] = []
        terms: list[list[Expr]] = []
        for n in range(count):
            wanted = add(mul(coarse, count), n)
            at: dict[Expr, Expr] = {axis: index.minimum(wanted, sub(axis.extent, 1))}
            if n and axis is self._along:
                states, updates = updates, []
            else:
                states = [Carry(next(serials), x.carry.dtype) for x in self._states]
                first = substitute((x.initial for x in self._states), at)
                initial |= zip(states, first, strict=True)
            at |= zip((x.carry for x in self._states), states, strict=True)
            updates += substitute((x.update for x in self._states), at)
            exists = index.at_least(axis.extent, add(wanted, 1))
            terms.append([_term(reader, at, exists) for reader in copy.readers])
        pairs = zip(copy.readers, zip(*terms, strict=True), strict=True)
        totals = [build.combine(reader.reduction.op, own) for reader, own in pairs]
        axes = [*self._axes]
        if axes[-1] is axis:
            axes[-2:] = axes[-1], axes[-2]
        nest = tuple(coarse if x is axis else x for x in axes)
        kernel, partials = _scan_kernel(nest, axes.index(self._along), initial, updates, totals)
        return kernel, {
            reader.reduction: self._finished(reader, axis, axes, node)
            for reader, node in zip(copy.readers, partials, strict=True)
        }

    def _finished(self, reader: _Reader, axis: Var, axes: Sequence[Var], partials: Node) -> Expr:
        """The rest of the reduction, over the `partials`, whose axes stand for `axes`."""
        coarse = index.variable(partials.shape[axes.index(axis)])
        position = dict(zip(self._position, reader.position, strict=True)) | {axis: coarse}
        rest = (coarse if x is reader.reduced[axis] else x for x in reader.reduction.over)
        partial = build.load(partials, tuple(position[x] for x in axes))
        return build.reduce(reader.reduction.op, rest, partial)


def _scan_kernel(
    axes: Shape, along: int, initial: dict[Expr, Expr], updates: list[Expr], outputs: list[Expr]
) -> tuple[Kernel, list[Node]]:
    """A scan from the `initial` value of each carry, and the buffers of its `outputs`."""
    shape, count = tuple(map(build.extent, axes)), len(updates)
    nodes: list[Node] = [Temporary(shape, x.dtype) for x in (*updates, *outputs)]
    before = states_before(axes, along, nodes[:count], [*initial.values()])
    values = substitute([*updates, *outputs], dict(zip(initial, before, strict=True)))
    stores = [Store(node, axes, value) for node, value in zip(nodes, values, strict=True)]
    has_steps = isinstance(axes[along], Var)
    return over(axes, *stores[0 if has_steps else count :], serial=[axes[along]]), nodes[count:]


def _term(reader: _Reader, at: dict[Expr, Expr], exists: Expr) -> Expr:
    neutral = const(identity(reader.reduction.op, reader.term.dtype), reader.term.dtype)
    return build.apply("where", exists, substitute([reader.term], at)[0], neutral)
