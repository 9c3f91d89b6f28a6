"""The last pass: the order of each kernel's loops, and of each inner buffer's axes.

A kernel runs through memory in the order of what it reads, and lays out its result in that same
order; a contraction puts its columns innermost. So a convolution's result is channels-last, and
all that follows it stays so, without any op knowing. What a caller sees is row-major.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jitnet.compiler import constants
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.attention import (
    Attention,
    BackToBackGemm,
    Statistic,
    match_back_to_back,
)
from jitnet.compiler.analysis.contraction import Contraction, match_contraction, match_depthwise
from jitnet.compiler.analysis.convolution import Conv3x3, as_conv3x3
from jitnet.compiler.analysis.loops import stride_hint
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import TRUE, Expr, Load, Reduce, Source, Var, const, loads, variables
from jitnet.compiler.ir.graph import Compute, Constant, GetResult, Loop, Node, Scope, source_of
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Store
from jitnet.compiler.passes import staging
from jitnet.compiler.passes.layout_cache import Precedents
from jitnet.compiler.passes.legalize_dtypes import legalize_dtypes
from jitnet.compiler.passes.winograd import outliers
from jitnet.compiler.passes.winograd import rewrite as winograd
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.renaming import Renaming
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import CostModel, Operand, Repacking

_OFTEN = 64  # uses of a weight that repay its copy


def lay_out(
    steps: Sequence[Step], row_major: Iterable[Node], cost_model: CostModel
) -> tuple[Step, ...]:
    """`steps` over flat buffers, with canonical kernels."""
    return tuple(_Layouts(row_major, cost_model).steps(steps))


def storage(node: Node) -> Node:
    """The node whose memory holds `node`: a loop's final state lies where it was carried."""
    if isinstance(node, GetResult) and isinstance(node.producer, Loop):
        return node.producer.carried[node.position]
    return node


class _Layouts:
    def __init__(self, row_major: Iterable[Node], cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._strides: dict[Source, tuple[Expr, ...]] = {}
        self._precedents = Precedents(self._launches, self._strides)
        self._fix(row_major)

    def _fix(self, nodes: Iterable[Node]) -> None:
        self._strides.update({node: index.strides(node.shape) for node in nodes})

    def steps(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, HostLoop):
                self._fix([*step.loop.carried, *step.loop.yields])
            elif chain := _gradient_chain(step.kernel):
                self._features_last(chain)
        for step, following in itertools.zip_longest(steps, steps[1:]):
            if isinstance(step, HostLoop):
                yield HostLoop(step.loop, tuple(self.steps(step.steps)))
            else:
                if isinstance(following, Launch):
                    self._as_updated(step.kernel, following.kernel)
                yield from map(_conditional, self._precedents.launches(step))

    def _as_updated(self, fill: Kernel, scatter: Kernel) -> None:
        """A scatter into zeros is laid out in the order of its updates."""
        store = scatter.stores[0]
        if store.target is fill.stores[0].target and store.combine and not loads(*fill.roots):
            self._choose(store, self._sorted(scatter.axes, store.value))

    def _features_last(self, chain: BackToBackGemm) -> None:
        """Blocks copy whole queries and keys, so these are never stored transposed."""
        for dot in chain.inner:
            for load in loads(dot.reduction):
                node, is_feature = source_of(load), [dot.k[-1] in i.free for i in load.index]
                if type(node) in (Node, Compute) and any(is_feature) and not is_feature[-1]:
                    order = sorted(range(len(is_feature)), key=is_feature.__getitem__)
                    self._strides.setdefault(node, index.strides(node.shape, order))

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
                steps = stride_hint(i, var)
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
        if kernel.attends and kernel is not launch.kernel and not match_back_to_back(kernel):
            kernel = launch.kernel  # its keys need one loop
        product = None if kernel.precision else match_contraction(kernel)
        conv = product and as_conv3x3(product)
        if conv and (tile := self._cost_model.winograd_tile(conv)):
            return self._winograd(launch, kernel, conv, tile)
        return self._direct(launch, kernel)

    def _winograd(
        self, launch: Launch, kernel: Kernel, conv: Conv3x3, tile: int
    ) -> Iterator[Launch]:
        """A check of the input; then Winograd's stages if it passes, and else the direct sum."""
        check = outliers.check(kernel, conv, tile)
        for part in check.kernels:
            yield from self._arranged(replace(launch, reason="it looks for outliers"), part)
        maps, products, rest = winograd.stages(kernel, conv, tile)
        safe = replace(launch, condition=check.is_safe)
        for spread in maps:
            yield self._finish(replace(safe, reason="it holds Winograd's inputs"), spread)
        yield from self._summed(replace(safe, reason="it holds Winograd's products"), products)
        yield from self._direct(safe, rest)
        unsafe = replace(launch, condition=check.is_unsafe, reason="it runs if there are outliers")
        yield from self._direct(unsafe, replace(kernel, is_fallback=True))

    def _direct(self, launch: Launch, kernel: Kernel) -> Iterator[Launch]:
        for is_left in (True, False):
            if staged := self._repacked(kernel, is_left):
                copying, kernel = staged
                yield self._finish(
                    replace(launch, reason="a contraction reads it repacked"), copying
                )
        yield from self._summed(launch, kernel)

    def _summed(self, launch: Launch, kernel: Kernel) -> Iterator[Launch]:
        if staged := self._in_parts(kernel):
            parts, kernel = staged
            yield from self._arranged(
                replace(launch, reason="it holds the parts of a long sum"), parts
            )
        yield from self._arranged(launch, kernel)

    def _arranged(self, launch: Launch, kernel: Kernel) -> Iterator[Launch]:
        if product := match_contraction(kernel):
            batch = [axis for axis in kernel.axes if axis not in (*product.m, *product.n)]
            rows = self._sorted(product.m, product.a)
            columns = sorted(product.n, key=lambda axis: estimate(axis.extent))
            axes = (*batch, *rows, *columns)
            if self._cost_model.is_skinny_gemm(kernel, product):
                axes, product = (*self._sorted([*batch, *rows], product.a), *columns), None
        elif chain := _gradient_chain(kernel):
            outer = [axis for axis in kernel.axes if axis not in chain.pv.n]
            axes = (*self._sorted(outer, chain.qk.a), *chain.pv.n)
        else:
            axes = _with_repeats(self._sorted(kernel.axes, *kernel.roots), kernel)
        laid = [store for store in kernel.stores if store.target in self._strides]
        if store := max(laid, key=lambda s: len(self._distances(s.target, s.index)), default=None):
            axes = _by_distance(axes, self._distances(store.target, store.index))
        if kernel.sequential:  # their own order is part of the meaning
            sequence = iter(kernel.sequential)
            axes = tuple(next(sequence) if axis in kernel.sequential else axis for axis in axes)
        kernel = replace(kernel, axes=axes)
        if staged := self._weights_turned(kernel):
            copying, kernel = staged
            yield self._finish(replace(launch, reason="a window reads it repacked"), copying)
        yield self._finish(launch, kernel, product)

    def _finish(self, launch: Launch, kernel: Kernel, product: Contraction | None = None) -> Launch:
        for store in kernel.stores:
            self._choose(store, kernel.axes)
        kernel = loops.merge_axes(self._flattened(kernel, product))
        free = {var for root in kernel.roots for var in variables(root)}.difference(kernel.axes)
        counters = tuple(sorted(free, key=lambda var: var.serial))
        names = Renaming()
        kernel = legalize_dtypes(names.kernel(replace(kernel, counters=counters)))
        operands = tuple(storage(node) for node in names.buffers if isinstance(node, Node))
        return replace(launch, kernel=kernel, operands=operands, counters=counters)

    def _choose(self, store: Store, axes: Sequence[Var]) -> None:
        """Lays out the target, if this kernel is the first to write it, in its loops' order."""
        target = store.target
        assert isinstance(target, Node)
        if isinstance(target, Statistic):
            self._fix([target])
        elif target not in self._strides:
            levels = {axis: level for level, axis in enumerate(axes, 1)}
            depth = [max([0, *(levels.get(v, 0) for v in variables(i))]) for i in store.index]
            order = sorted(range(len(depth)), key=depth.__getitem__)
            self._strides[target] = index.strides(target.shape, order)

    def _flattened(self, kernel: Kernel, product: Contraction | None) -> Kernel:
        orders: dict[Expr, tuple[Var, ...]] = {
            part: self._sorted(part.over, product.a if product else part.body)
            for part in loops.subexpressions(kernel.roots)
            if isinstance(part, Reduce) and all(var.extent.is_size for var in part.over)
        }

        may_turn = kernel.axes and not (product or kernel.attends)

        def flatten(old: Expr, args: list[Expr]) -> Expr:
            if isinstance(old, Load):
                source, position = source_of(old), args[:-1]
                if may_turn:
                    source, position = _turned(source, position, kernel.axes[-1], len(orders) > 0)
                return Load(source, (self._offset(source, position),), args[-1])
            if isinstance(old, Reduce) and old in orders:
                return build.reduce(old.op, orders[old], args[-1])
            return rebuild(old, args)

        kernel = kernel.with_roots(rewrite(kernel.roots, flatten, enter=lambda expr: expr.reads))
        stores = (replace(s, index=(self._offset(s.target, s.index),)) for s in kernel.stores)
        return replace(kernel, stores=tuple(stores))

    def _repacked(self, kernel: Kernel, is_left: bool) -> tuple[Kernel, Kernel] | None:
        """A kernel that copies one factor of a contraction, and `kernel` reading the copy."""
        if (product := match_contraction(kernel)) is None:
            return None
        factor = product.a if is_left else product.b
        load = build.unwidened(factor)
        if not isinstance(load, Load) or any(i.reads for i in load.index):
            return None
        inner = self._sorted(product.k, product.a)[-1]
        operand = Operand(load, self._offset(load.source, load.index), inner, is_left)
        wanted = self._cost_model.repacking(kernel, product, operand)
        if not (staged := wanted and staging.repacked(load, kernel.axes, product.k, wanted)):
            return None
        copying, copy = staged
        roots = rewrite(kernel.roots, done={factor: build.cast(copy, factor.dtype)})
        return copying, kernel.with_roots(roots)

    def _weights_turned(self, kernel: Kernel) -> tuple[Kernel, Kernel] | None:
        """A copy of a window's weights that the innermost loop runs along, if they can change."""
        if (window := match_depthwise(kernel)) is None:
            return None
        for factor in (window.a, window.b):
            load, along = build.unwidened(factor), kernel.axes[-1]
            if (
                not isinstance(load, Load)
                or load.source.constant
                or any(i.reads for i in load.index)
            ):
                continue
            uses = loops.trip_count(axis for axis in kernel.axes if axis not in load.free)
            jumps = (
                along in load.index
                and stride_hint(self._offset(load.source, load.index), along) > 1
            )
            if jumps and uses >= _OFTEN:
                wanted = Repacking(factor.dtype, along)
                if staged := staging.repacked(load, kernel.axes, window.k, wanted):
                    return staged[0], kernel.with_roots(
                        rewrite(kernel.roots, done={factor: staged[1]})
                    )
        return None

    def _stride(self, total: Reduce, var: Var) -> int:
        """The bytes by which the widest read of `total` moves with `var`; zero if unsteady."""
        load = max(loads(total), key=lambda load: len(load.free), default=None)
        if load is None or load.source.constant:  # which is laid out to suit its reader
            return 0
        step = stride_hint(self._offset(load.source, load.index), var)
        return 0 if math.isinf(step) else int(step * load.dtype.itemsize)

    def _in_parts(self, kernel: Kernel) -> tuple[Kernel, Kernel] | None:
        """Cuts the kernel's one reduction, if the device finds it too long."""
        match loops.inner_loops(kernel):
            case [Reduce() as total] if total.free >= {*kernel.axes} and not kernel.sequential:
                if not all(var.extent.is_size for var in total.over):
                    return None
                product = match_contraction(kernel)
                over = self._sorted(total.over, product.a if product else total.body)
                stride = self._stride(total, over[-1])
                if longest := self._cost_model.split_length(kernel, total, product, stride):
                    return staging.in_parts(kernel, total, over, longest, exact=bool(product))
        return None


def _conditional(launch: Launch) -> Step:
    """A launch with a condition, as a loop of zero iterations or one."""
    if launch.condition is None:
        return launch
    body = Scope(index.variable(const(1)), exact=False, parent=None)
    loop = Loop((), BOOL, body, launch.condition, carried=(), initial=(), yields=(), condition=None)
    return HostLoop(loop, (launch,))


def _gradient_chain(kernel: Kernel) -> BackToBackGemm | None:
    return None if isinstance(chain := match_back_to_back(kernel), Attention) else chain


def _by_distance(axes: Sequence[Var], distances: dict[Expr, float]) -> tuple[Var, ...]:
    ranked = iter(sorted((a for a in axes if a in distances), key=lambda a: -distances[a]))
    return tuple(next(ranked) if axis in distances else axis for axis in axes)


def _with_repeats(axes: Sequence[Var], kernel: Kernel) -> tuple[Var, ...]:
    """`axes`, with each along which the values only repeat, as in upsampling, beside its place."""
    order, read = list(axes), {var for store in kernel.stores for var in store.value.free}
    for place in kernel.stores[0].index:
        match sorted(variables(place), key=read.__contains__):
            case [repeat, coarse] if (
                repeat not in read and coarse in read and place.free <= {*axes}
            ):
                order.remove(repeat)
                order.insert(order.index(coarse) + 1, repeat)
    return tuple(order)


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
    array = constants.fold_constant([axes[axis] for axis in order], Load(source, axes, TRUE))
    shape = tuple(source.shape[axis] for axis in order)
    return Constant(shape, source.dtype, array), [position[axis] for axis in order]
