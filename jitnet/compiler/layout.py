"""The third pass: the order of each kernel's loops, and of each inner buffer's axes.

A kernel runs through memory in the order of what it reads, and lays out its result in that same
order; a contraction puts its columns innermost. So a convolution's result is channels-last, and
all that follows it stays so, without any op knowing. What a caller sees is row-major.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jitnet.compiler import build, constants, index, loops, polynomials, stages
from jitnet.compiler.canonical import Renaming
from jitnet.compiler.contraction import Contraction, contraction_of
from jitnet.compiler.ir import TRUE, Expr, Fold, Load, Reduce, Source, Var, loads, variables
from jitnet.compiler.nodes import Constant, Loop, Node, Part, source_of
from jitnet.compiler.program import Kernel, Launch, Repeat, Step, Store
from jitnet.compiler.rewriting import rebuild, rewrite
from jitnet.compiler.sizes import Sizes, estimate

_SHORT_RUN = 16  # steps of a contraction's inner loop that cannot pay for a padding test
_REUSED = 64  # elements along each of a contraction's axes, from which a copy pays


def lay_out(steps: Sequence[Step], row_major: Iterable[Node]) -> tuple[Step, ...]:
    """`steps` over flat buffers, with canonical kernels."""
    return tuple(_Layouts(row_major).steps(steps))


def storage(node: Node) -> Node:
    """The node whose memory holds `node`: a loop's final state lies where it was carried."""
    if isinstance(node, Part) and isinstance(node.whole, Loop):
        return node.whole.carried[node.position]
    return node


def reach(position: Expr, var: Expr) -> float:
    """A typical distance that `position` moves with `var`: zero if none, infinite if unsteady."""
    step = polynomials.stride(position, var)
    return abs(Sizes(None)[step]) if step is not None and step.is_size else math.inf


class _Layouts:
    def __init__(self, row_major: Iterable[Node]) -> None:
        self._strides: dict[Source, tuple[Expr, ...]] = {}
        self._fix(row_major)

    def _fix(self, nodes: Iterable[Node]) -> None:
        self._strides.update({node: index.strides(node.shape) for node in nodes})

    def steps(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Repeat):
                self._fix([*step.loop.carried, *step.loop.following])
        for step in steps:
            if isinstance(step, Repeat):
                yield Repeat(step.loop, tuple(self.steps(step.steps)))
            else:
                yield from self._launches(step)

    def _offset(self, source: Source, position: Sequence[Expr]) -> Expr:
        assert isinstance(source, Node)
        if source not in self._strides:
            self._fix([source])
        return index.offset(position, self._strides[source])

    def _distances(self, source: Source, position: Sequence[Expr]) -> dict[Expr, float]:
        """How far apart in memory the steps of each variable lie, roughly."""
        self._offset(source, position)
        distances: dict[Expr, float] = {}
        for i, stride in zip(position, self._strides[source], strict=True):
            for var in i.free:
                steps = reach(i, var)
                distance = estimate(stride) * (1.5 if math.isinf(steps) else steps)
                distances[var] = distances.get(var, 0) + distance
        return distances

    def _sorted(self, axes: Sequence[Var], *roots: Expr) -> tuple[Var, ...]:
        """`axes` in the memory order of the load that spans most of them; the rest stay put."""
        read = [load for load in loads(*roots) if not load.source.constant] or loads(*roots)
        leader = max(read, key=lambda load: self._claim(load, axes), default=None)
        return _by_distance(axes, self._distances(leader.source, leader.index) if leader else {})

    def _claim(self, load: Load, axes: Sequence[Var]) -> tuple[int, bool]:
        node = source_of(load)
        chosen = node in self._strides and self._strides[node] != index.strides(node.shape)
        return len(load.free.intersection(axes)), chosen

    def _launches(self, launch: Launch) -> Iterator[Launch]:
        kernel = loops.split_divided(launch.kernel)
        product = contraction_of(kernel)
        if product and (staged := self._repacked(product)):
            stage, operand = staged
            yield self._finish(replace(launch, reason="a contraction reads it repacked"), stage)
            kernel = kernel.with_roots(rewrite(kernel.roots, done={product.left: operand}))
        if halves := self._in_parts(kernel):
            yield self._arranged(
                replace(launch, reason="it holds the parts of a long sum"), halves[0]
            )
            kernel = halves[1]
        yield self._arranged(launch, kernel)

    def _arranged(self, launch: Launch, kernel: Kernel) -> Launch:
        if product := contraction_of(kernel):
            batch = [axis for axis in kernel.axes if axis not in (*product.rows, *product.columns)]
            columns = sorted(product.columns, key=lambda axis: estimate(axis.extent))
            axes = (*batch, *self._sorted(product.rows, product.left), *columns)
        else:
            axes = self._sorted(kernel.axes, *kernel.roots)
        laid = [store for store in kernel.stores if store.target in self._strides]
        if store := max(laid, key=lambda s: len(self._distances(s.target, s.index)), default=None):
            axes = _by_distance(axes, self._distances(store.target, store.index))
        if kernel.ordered:  # their own order is part of the meaning
            sequence = iter(kernel.ordered)
            axes = tuple(next(sequence) if axis in kernel.ordered else axis for axis in axes)
        return self._finish(launch, replace(kernel, axes=axes), product)

    def _finish(self, launch: Launch, kernel: Kernel, product: Contraction | None = None) -> Launch:
        for store in kernel.stores:
            self._choose(store, kernel.axes)
        kernel = loops.merge_axes(self._flattened(kernel, product))
        free = {var for root in kernel.roots for var in variables(root)}.difference(kernel.axes)
        counters = tuple(sorted(free, key=lambda var: var.serial))
        names = Renaming()
        kernel = names.kernel(replace(kernel, counters=counters))
        operands = tuple(storage(node) for node in names.buffers if isinstance(node, Node))
        return replace(launch, kernel=kernel, operands=operands, counters=counters)

    def _choose(self, store: Store, axes: Sequence[Var]) -> None:
        """Lays out the target, if this kernel is the first to write it, in its loops' order."""
        target = store.target
        assert isinstance(target, Node)
        if target not in self._strides:
            levels = {axis: level for level, axis in enumerate(axes, 1)}
            depth = [max([0, *(levels.get(v, 0) for v in variables(i))]) for i in store.index]
            order = sorted(range(len(depth)), key=depth.__getitem__)
            self._strides[target] = index.strides(target.shape, order)

    def _flattened(self, kernel: Kernel, product: Contraction | None) -> Kernel:
        orders: dict[Expr, tuple[Var, ...]] = {
            part: self._sorted(part.over, product.left if product else part.body)
            for part in loops.moving_parts(kernel.roots)
            if isinstance(part, Reduce) and all(var.extent.is_size for var in part.over)
        }

        def flatten(old: Expr, args: list[Expr]) -> Expr:
            if isinstance(old, Load):
                source, position = source_of(old), args[:-1]
                if not product and kernel.axes:
                    source, position = _turned(source, position, kernel.axes[-1], len(orders) > 0)
                return Load(source, (self._offset(source, position),), args[-1])
            if isinstance(old, Reduce) and old in orders:
                return build.reduce(old.op, orders[old], args[-1])
            return rebuild(old, args)

        kernel = kernel.with_roots(rewrite(kernel.roots, flatten, enter=lambda expr: expr.reads))
        stores = (replace(s, index=(self._offset(s.target, s.index),)) for s in kernel.stores)
        return replace(kernel, stores=tuple(stores))

    def _repacked(self, product: Contraction) -> tuple[Kernel, Expr] | None:
        """Copies the left operand, if the inner loop would test a mask or jump through it."""
        load = product.left
        if not isinstance(load, Load) or any(i.reads for i in load.index):
            return None
        inner = self._sorted(product.depth, load)[-1]
        distance = self._distances(load.source, load.index).get(inner, 0)
        if load.mask is TRUE:
            groups = product.rows, product.columns, product.depth
            large = all(estimate(*(var.extent for var in group)) >= _REUSED for group in groups)
            wanted = large and distance >= _REUSED
        else:
            steady = inner not in load.mask.free and distance == 1
            wanted = not steady or estimate(inner.extent) < _SHORT_RUN
        return stages.repacked(load, product.depth) if wanted else None

    def _in_parts(self, kernel: Kernel) -> tuple[Kernel, Kernel] | None:
        """Cuts the kernel's one reduction, if it is too long for the cache or for one thread."""
        inner = [
            part for part in loops.moving_parts(kernel.roots) if isinstance(part, Reduce | Fold)
        ]
        total, product = inner[0] if len(inner) == 1 else None, contraction_of(kernel)
        if not isinstance(total, Reduce) or kernel.ordered or not total.free >= {*kernel.axes}:
            return None
        if (product and product.weighted) or not all(var.extent.is_size for var in total.over):
            return None
        over = self._sorted(total.over, product.left if product else total.body)
        return stages.in_parts(kernel, total, over, product is not None)


def _by_distance(axes: Sequence[Var], distances: dict[Expr, float]) -> tuple[Var, ...]:
    ranked = iter(sorted((a for a in axes if a in distances), key=lambda a: -distances[a]))
    return tuple(next(ranked) if axis in distances else axis for axis in axes)


def _turned(
    source: Node, position: list[Expr], innermost: Var, reused: bool
) -> tuple[Node, list[Expr]]:
    """A small constant in a reduction, transposed so that the innermost loop runs along it."""
    moving = [axis for axis, i in enumerate(position) if innermost in i.free]
    if not (reused and isinstance(source, Constant) and len(moving) == 1):
        return source, position
    if estimate(*source.shape[moving[0] + 1 :]) == 1 or source.array.size > 1 << 20:
        return source, position
    order = sorted(range(len(position)), key=moving.__contains__)
    axes = tuple(map(index.variable, source.shape))
    array = constants.derive([axes[axis] for axis in order], Load(source, axes, TRUE))
    shape = tuple(source.shape[axis] for axis in order)
    return Constant(shape, source.dtype, array), [position[axis] for axis in order]
