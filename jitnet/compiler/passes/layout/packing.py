"""Operand packing: copies an operand first, in the type and layout that its reader wants.

    y[i, f] = add((x[c, i + r - 1] if inside) * w[f, c, r] for c, r)
    ->  t[c, j] = x[c, j - 1] if inside                        with c innermost
        y[i, f] = add(t[c, i + r] * w[f, c, r] for c, r)

It is safe for a load whose indices read no data and have known bounds, and whose mask, if it has
one, only pads with zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import gemm_of
from jitnet.compiler.analysis.loops import bound_by, inner_loops, stride_hint, trip_count
from jitnet.compiler.analysis.scatters import columns_of, is_scatter
from jitnet.compiler.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    loads,
    variables,
)
from jitnet.compiler.ir.graph import Node, Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.flatten import assign_strides
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import Operand

_MIN_REUSE = 64  # uses of an element that repay its copy
_MIN_GATHERS, _MIN_LANES = 2, 8  # the same for a gathered element; and the length of its vectors
_MIN_TRANSPOSED = 1 << 14  # elements that repay another kernel
_MAX_PAIRWISE = 256  # terms, beyond which a sum across lanes costs little


def pack_a(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Packs a GEMM's A operand, if the target asks for that."""
    return _pack_operand(kernel, layouts, is_a=True)


def pack_b(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Packs a GEMM's B operand, if the target asks for that."""
    return _pack_operand(kernel, layouts, is_a=False)


def _pack_operand(kernel: Kernel, layouts: Layouts, is_a: bool) -> list[Piece] | None:
    if not (gemm := gemm_of(kernel)) or gemm.blocks:
        return None
    if not (load := packable_load(value := gemm.a if is_a else gemm.b)):
        return None
    inner = layouts.memory_order(gemm.k, gemm.a)[-1]
    other = _plain_load(gemm.b if is_a else gemm.a)
    other_offset = other and layouts.offset(other.source, other.index)
    operand = Operand(load, layouts.offset(load.source, load.index), inner, is_a, other_offset)
    if not (wanted := layouts.cost_model.repacking(kernel, gemm, operand)):
        return None
    loops = kernel.axes, gemm.k, wanted.along
    found = packed_copy(load, *loops, lambda x, _: build.cast(x, wanted.dtype), wanted.multiple)
    if not found:
        return None
    roots = rewrite(kernel.roots, done={value: build.cast(found[1], value.dtype)})
    return [found[0], Piece(matched(kernel.with_roots(roots)))]


def pack_reused(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Makes a much reused operand of a reduction contiguous along the innermost axis, as another
    is. A depthwise convolution's weights are one."""
    match inner_loops(kernel):
        case [Reduce(over=over) as reduction] if kernel.axes and not kernel.pattern:
            along, terms = kernel.axes[-1], trip_count([*kernel.axes, *over])
        case _:
            return None
    operands = [x for x in loads(reduction) if not (x.source.constant or x.free.isdisjoint(over))]
    if kernel.sequential or not any(_stride(load, along, layouts) == 1 for load in operands):
        return None
    for load in operands:
        steps = [stride_hint(i, along) for i in load.index]
        is_strided = sum(steps) == 1 and _stride(load, along, layouts) > 1
        if is_strided and terms >= _MIN_REUSE * estimate(*source_of(load).shape):
            return _transposed(kernel, source_of(load), steps.index(1), layouts, [load])
    return None


def pack_rows(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """For several passes over each row, as in a norm: transposes the operands that are strided
    along the result's contiguous axis, since every pass would gather them."""
    is_plain = not (kernel.pattern or kernel.is_flash or kernel.sequential)
    if layouts.cost_model.is_simt or not is_plain or trip_count(kernel.axes) < _MIN_TRANSPOSED:
        return None
    along, pieces = kernel.axes[-1], list[Piece]()
    reduced = [x for x in loads(*inner_loops(kernel)) if all(map(_is_whole_axis, x.index))]
    written = {store.target for store in kernel.stores}
    for load in loads(*kernel.roots):
        reads = [x for x in reduced if x.source is load.source and x is not load]
        is_whole = {*load.index} - {ZERO} == {*kernel.axes} and load.source not in written
        is_strided = reads and is_whole and _stride(load, along, layouts) >= _MIN_LANES
        if is_strided and _is_dense(load, axis := load.index.index(along)):
            copying, rest = _transposed(kernel, source_of(load), axis, layouts, [load, *reads])
            pieces, kernel = [*pieces, copying], rest.kernel
    return [*pieces, Piece(kernel)] if pieces else None


def _is_whole_axis(position: Expr) -> bool:
    return isinstance(position, Var) or position is ZERO


def pack_gathered(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Makes a gathered tensor contiguous along an axis that the gather ignores, like channels."""
    if kernel.pattern:
        return None
    own_loops = {*kernel.axes, *(var for loop in inner_loops(kernel) for var in bound_by(loop))}
    gathers = [load for load in loads(*kernel.roots) if any(i.reads for i in load.index)]
    written = {store.target for store in kernel.stores}
    for source in dict.fromkeys(source_of(x) for x in gathers if x.source not in written):
        own = [load for load in gathers if load.source is source]
        reads = sum(trip_count(own_loops & {*variables(load)}) for load in own)
        dense = [n for n in range(len(source.shape)) if all(_is_dense(load, n) for load in own)]
        is_strided = dense and all(_stride(own[0], own[0].index[n], layouts) > 1 for n in dense)
        if is_strided and layouts.cost_model.is_simt:  # threads follow a store's fixed layout
            fixed = (store for store in kernel.stores if store.target in layouts.strides)
            is_strided = all(_stride(x, own[0].index[dense[-1]], layouts) <= 1 for x in fixed)
        if is_strided and reads >= _MIN_GATHERS * estimate(*source.shape):
            return _transposed(kernel, source, dense[-1], layouts, own)
    return None


def pack_scattered(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Scatters into a copy of the target that is contiguous along the same axis as the updates."""
    if layouts.cost_model.is_simt or not is_scatter(kernel):
        return None
    [store] = kernel.stores
    target, updates = store.target, [x for x in loads(store.value) if x.free & {*kernel.sequential}]
    assert isinstance(target, Node)
    strided = (
        axis
        for axis, var in columns_of(kernel).items()
        if trip_count([var]) >= _MIN_LANES and _stride(store, var, layouts) > 1
        if any(_stride(load, var, layouts) == 1 for load in updates)
    )
    is_reused = trip_count(kernel.axes) >= _MIN_GATHERS * estimate(*target.shape)
    if not is_reused or (axis := next(strided, None)) is None:
        return None
    copying = _transposing(target, axis, layouts)
    [copy] = copying.kernel.stores
    back = Store(target, copy.index, build.load(copy.target, copy.index))
    scatter = replace(kernel, stores=(replace(store, target=copy.target),))
    return [copying, Piece(scatter), Piece(replace(copying.kernel, stores=(back,)))]


def pack_pairwise(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """For a short reduction over all pairs that is no GEMM, such as a distance: makes one operand
    contiguous along its rows, so that each lane takes a pair and none are summed across."""
    if kernel.pattern or kernel.is_flash or layouts.cost_model.is_simt:
        return None
    match inner_loops(kernel):
        case [Reduce(over=(k,)) as pairs]:
            rows: Sequence[Var] = kernel.axes[-1:]
        case [Reduce(over=(k,)) as pairs, Reduce(over=rows), *_]:
            pass
        case _:
            return None
    if not (rows and rows[-1] in pairs.free and isinstance(k.extent, Const)):
        return None
    match [load for load in loads(pairs) if load.free >= {k, rows[-1]}]:
        case [load] if rows[-1] in load.index and _is_dense(load, n := load.index.index(rows[-1])):
            terms = trip_count(x for x in {*kernel.axes, *rows, k} if x in pairs.body.free)
            reuse = terms // estimate(*source_of(load).shape)
            is_short = k.extent.value <= _MAX_PAIRWISE and trip_count(rows[-1:]) >= _MIN_REUSE
            is_strided = _stride(load, k, layouts) == 1
            is_only_read = all(store.target is not load.source for store in kernel.stores)
            if is_short and is_strided and is_only_read and reuse >= _MIN_REUSE:
                return _transposed(kernel, source_of(load), n, layouts, [load])
    return None


def _transposing(source: Node, last: int, layouts: Layouts) -> Piece:
    """A kernel that copies `source` with the axis `last` innermost."""
    axes, copy = tuple(map(index.variable, source.shape)), Temporary(source.shape, source.dtype)
    element = build.load(source, axes)
    order = sorted(layouts.memory_order(variables(element), element), key=lambda x: x is axes[last])
    return packing_piece(Kernel(tuple(order), (Store(copy, axes, element),)))


def packing_piece(copying: Kernel) -> Piece:
    """A copy that is laid out in the order of its loops."""
    return Piece(copying, "it packs an operand of the next kernel", resume_at=assign_strides)


def _transposed(
    kernel: Kernel, source: Node, last: int, layouts: Layouts, reads: Sequence[Load]
) -> list[Piece]:
    """`_transposing`, and then `kernel` with its `reads` of that copy."""
    copying = _transposing(source, last, layouts)
    copy = copying.kernel.stores[0].target

    def change(old: Expr, args: list[Expr]) -> Expr:
        return Load(copy, tuple(args[:-1]), args[-1]) if old in reads else rebuild(old, args)

    return [
        copying,
        Piece(kernel.with_roots(rewrite(kernel.roots, change, enter=lambda x: x.reads))),
    ]


def _stride(access: Load | Store, var: Expr, layouts: Layouts) -> float:
    buffer = access.source if isinstance(access, Load) else access.target
    return stride_hint(layouts.offset(buffer, access.index), var)


def _is_dense(load: Load, axis: int) -> bool:
    """Whether a long loop indexes `axis`, and no other part of `load`."""
    var, others = load.index[axis], (x for n, x in enumerate(load.args) if n != axis)
    is_long = isinstance(var, Var) and trip_count([var]) >= _MIN_LANES
    return is_long and all(var not in other.free for other in others)


def _plain_load(value: Expr) -> Load | None:
    load = build.unwidened(value)
    return load if isinstance(load, Load) and not any(i.reads for i in load.index) else None


def packable_load(value: Expr) -> Load | None:
    """The load that `value` widens, if its indices read no data, and its mask only pads."""
    load = _plain_load(value)
    is_padded = load and load.mask in (TRUE, build.inside(load.index, source_of(load).shape))
    return load if is_padded else None


def bounding_box(
    load: Load, loops: Collection[Expr], axes: Iterable[int]
) -> dict[int, tuple[Expr, Expr]] | None:
    """For each of `axes`, the first index that `loops` reach, and how many they span."""
    box = {}
    for n in axes:
        low, high = (_bound(load.index[n], loops, upper) for upper in (False, True))
        if low is None or high is None:
            return None
        size, whole = add(sub(high, low), 1), source_of(load).shape[n]
        # The bounds of an index with divisions may be far wider than the axis.
        is_loose = load.mask.free.isdisjoint(load.index[n].free) and not low.free | high.free
        box[n] = (ZERO, whole) if is_loose and estimate(size) > estimate(whole) else (low, size)
    return box


def _bound(position: Expr, loops: Collection[Expr], upper: bool) -> Expr | None:
    """A bound on `position` over `loops`, which may depend on the counters of host loops."""
    terms = polynomials.terms(position).items()
    own = polynomials.from_terms({m: k for m, k in terms if any(x.free & {*loops} for x in m)})
    bound = intervals.symbolic_bound(own, upper=upper)
    return bound and add(sub(position, own), bound)


def packed_copy(
    load: Load,
    outer: Sequence[Var],
    k: Sequence[Var],
    along: Var | None,
    element: Callable[[Expr, Expr], Expr],
    multiple: int = 1,
) -> tuple[Piece, Expr] | None:
    """A kernel that copies all that the loops read by `load`, and the load of that copy.

    `element` gives each value from the source's, which is zero in the padding, and from the
    condition that it is not padding. The copy is contiguous `along` an axis, by default one of `k`,
    which is padded to a `multiple`.
    """
    source, position = source_of(load), load.index
    if not (box := bounding_box(load, {*outer, *k}, range(len(position)))):
        return None
    lows = [low for low, _ in box.values()]
    shape = tuple(
        mul(index.ceildiv(size, multiple), multiple) if along in i.free else size
        for i, (_, size) in zip(position, box.values(), strict=True)
    )
    axes = tuple(map(index.variable, shape))
    inside = build.inside(at := tuple(map(add, axes, lows)), source.shape)
    value = element(build.load(source, at, inside), inside)
    # K axes go last, and whole ones after sliding windows. A batch axis stays in front.
    summed = [n for n, i in enumerate(position) if not i.free.isdisjoint(k)]
    ranks = {axes[n]: 1 + (position[n] in k) for n in summed if n or summed == [0]}
    ranks |= {axis: 3 for axis, i in zip(axes, position, strict=True) if along in i.free}
    order = sorted((a for a in axes if isinstance(a, Var)), key=lambda a: ranks.get(a, 0))
    copy = Temporary(shape, value.dtype)
    piece = packing_piece(Kernel(tuple(order), (Store(copy, axes, value),)))
    return piece, Load(copy, tuple(map(sub, position, lows)), TRUE)
