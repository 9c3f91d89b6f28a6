"""Transposes an operand or result of a kernel, where its vectors would otherwise be strided.

    y[i, c] = x[c, ids[i]]    ->    t[n, c] = x[c, n]; y[i, c] = t[ids[i], c]

Each rule names a kind of kernel that uses an element often enough to repay the copy.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import gemm_of
from jitnet.compiler.analysis.loops import (
    bound_by,
    covers_once,
    inner_loops,
    is_costly,
    stride_hint,
    subexpressions,
    trip_count,
)
from jitnet.compiler.analysis.recurrence import carried_values
from jitnet.compiler.analysis.scatters import columns_of, is_scatter
from jitnet.compiler.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Load,
    Reduce,
    Source,
    Var,
    loads,
    variables,
)
from jitnet.compiler.ir.graph import Node, Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.layout.packing import packing_piece
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import mul
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import estimate

_MIN_REUSE = 64  # uses of an element that repay its copy
_MIN_GATHERS, _MIN_LANES = 2, 8  # the same for a gathered element; and the length of its vectors
_CROWDED, _CROWD = 1 << 10, 32  # a stride in bytes that leaves four sets of L1; and too many lines
_MAX_PAIRWISE = 256  # terms, beyond which a sum across lanes costs little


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
    is_plain = kernel.axes and not (kernel.pattern or kernel.is_flash or kernel.sequential)
    if (
        layouts.cost_model.is_simt
        or not is_plain
        or trip_count(kernel.axes) < OPTIONS.min_reordered
    ):
        return None
    along, pieces = kernel.axes[-1], list[Piece]()
    reduced = [x for x in loads(*inner_loops(kernel)) if all(map(_is_whole_axis, x.index))]
    written = {store.target for store in kernel.stores}
    for load in loads(*kernel.roots):
        reads = [x for x in reduced if x.source is load.source and x is not load]
        if not (reads and along in load.index) or load.source in written:
            continue
        is_whole = {*load.index} - {ZERO} == {*kernel.axes}
        is_shared = trip_count(kernel.axes) >= _MIN_REUSE * estimate(*source_of(load).shape)
        stride = _stride(load, along, layouts)
        is_strided = stride > 1 if is_shared else is_whole and stride >= _MIN_LANES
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
            copying, rest = _transposed(kernel, source, dense[-1], layouts, own)
            if layouts.cost_model.is_simt or kernel.sequential:
                return [copying, rest]
            return [copying, *_with_results_along(rest.kernel, own[0].index[dense[-1]], layouts)]
    return None


def pack_scattered(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Scatters into a copy of the target that is contiguous along an axis that no index moves."""
    if layouts.cost_model.is_simt or not is_scatter(kernel):
        return None
    [store] = kernel.stores
    target, updates = store.target, [x for x in loads(store.value) if x.free & {*kernel.sequential}]
    assert isinstance(target, Node)
    is_irregular = any(i.reads for i in store.index)
    strided = (
        axis
        for axis, var in columns_of(kernel).items()
        if trip_count([var]) >= _MIN_LANES and _stride(store, var, layouts) > 1
        if is_irregular or any(_stride(load, var, layouts) == 1 for load in updates)
    )
    is_reused = trip_count(kernel.axes) >= _MIN_GATHERS * estimate(*target.shape)
    if not is_reused or (axis := next(strided, None)) is None:
        return None
    copying = _transposing(target, axis, layouts)
    [copy] = copying.kernel.stores
    back = Store(target, copy.index, build.load(copy.target, copy.index))
    scatter = replace(kernel, stores=(replace(store, target=copy.target),))
    pieces = _with_operands_along(scatter, columns_of(kernel)[axis], updates, layouts)
    return [copying, *pieces, Piece(replace(copying.kernel, stores=(back,)))]


def pack_scanned(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """For a costly scan along the contiguous axis: gives each lane a row of its own."""
    if layouts.cost_model.is_simt or kernel.sequential != kernel.axes[-1:] or len(kernel.axes) < 2:
        return None
    *outer, row, step = kernel.axes
    is_long = trip_count([row]) >= _MIN_LANES and trip_count(kernel.axes) >= OPTIONS.min_reordered
    is_plain = carried_values(kernel) and not inner_loops(kernel)
    if not (is_long and is_plain and any(map(is_costly, subexpressions(kernel.roots)))):
        return None
    *copies, scan = _with_operands_along(kernel, row, loads(*kernel.roots), layouts)
    kernel = replace(scan.kernel, axes=(*outer, step, row))
    return [*copies, *_with_results_along(kernel, row, layouts)]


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


def stage_crowded(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """For a GEMM whose result is channels-first, with a stride at which the cache lines of a tile's
    columns would evict each other: stores it channels-last first."""
    if layouts.cost_model.is_simt or kernel.is_fallback or not (gemm := gemm_of(kernel)):
        return None
    column, fixed = gemm.n[-1], [x for x in kernel.stores if x.target in layouts.strides]
    offsets = (mul(layouts.offset(x.target, x.index), x.target.dtype.itemsize) for x in fixed)
    steps = (polynomials.stride(offset, column) for offset in offsets)
    is_large = trip_count([column]) >= _CROWD and trip_count(kernel.axes) >= OPTIONS.min_reordered
    if not (is_large and gemm.m and any(x and index.is_multiple(x, _CROWDED) for x in steps)):
        return None
    can_swap = any(_stride(load, gemm.m[-1], layouts) == 1 for load in loads(gemm.a))
    if can_swap and not gemm.is_prepacked:  # the schedule then vectorizes M
        return None
    first, *copies = _with_results_along(kernel, column, layouts)
    return [first._replace(kernel=matched(first.kernel)), *copies] if copies else None


def _with_operands_along(
    kernel: Kernel, along: Var, reads: Sequence[Load], layouts: Layouts
) -> list[Piece]:
    """`kernel`, after the copies that make those of `reads` contiguous that are strided `along`."""
    pieces, written = list[Piece](), {store.target for store in kernel.stores}
    for load in (x for x in reads if along in x.index and x.source not in written):
        axis, source = load.index.index(along), source_of(load)
        is_read_whole = estimate(*source.shape) <= trip_count(variables(load))
        if is_read_whole and _is_dense(load, axis) and _stride(load, along, layouts) > 1:
            copying, rest = _transposed(kernel, source, axis, layouts, [load])
            pieces, kernel = [*pieces, copying], rest.kernel
    return [*pieces, Piece(kernel)]


def _with_results_along(kernel: Kernel, along: Expr, layouts: Layouts) -> list[Piece]:
    """`kernel` writing to copies where a fixed layout is strided `along`, and their transposes."""
    fixed = (store for store in kernel.stores if store.target in layouts.strides)
    strided = (x for x in fixed if _stride(x, along, layouts) > 1 and _fills_target(x, kernel))
    copies: dict[Source, Temporary] = {
        x.target: Temporary(x.target.shape, x.target.dtype)
        for x in strided
        if isinstance(x.target, Node)
    }
    states = {x: copies[x.source] for x in loads(*kernel.roots) if x.source in copies}  # of a scan
    kernel = _reading(kernel, states)
    stores = tuple(replace(x, target=copies.get(x.target, x.target)) for x in kernel.stores)
    reason = "its stores would scatter in the layout of its reader" if copies else None
    pieces = [Piece(replace(kernel, stores=stores), reason)]
    for target, copy in copies.items():
        position = tuple(map(index.variable, copy.shape))
        axes = tuple(var for var in position if isinstance(var, Var))
        pieces.append(Piece(Kernel(axes, (Store(target, position, build.load(copy, position)),))))
    return pieces


def _fills_target(store: Store, kernel: Kernel) -> bool:
    """Whether it sets each element of its target once."""
    assert isinstance(store.target, Node)
    is_plain = store.mask is TRUE and not (store.combine or any(i.reads for i in store.index))
    return is_plain and covers_once(store.index, store.target.shape, kernel.axes)


def _transposing(source: Node, last: int, layouts: Layouts) -> Piece:
    """A kernel that copies `source` with the axis `last` innermost."""
    axes, copy = tuple(map(index.variable, source.shape)), Temporary(source.shape, source.dtype)
    element = build.load(source, axes)
    order = sorted(layouts.memory_order(variables(element), element), key=lambda x: x is axes[last])
    return packing_piece(Kernel(tuple(order), (Store(copy, axes, element),)))


def _transposed(
    kernel: Kernel, source: Node, last: int, layouts: Layouts, reads: Sequence[Load]
) -> list[Piece]:
    """`_transposing`, and then `kernel` with its `reads` of that copy."""
    copying = _transposing(source, last, layouts)
    copy = copying.kernel.stores[0].target
    return [copying, Piece(_reading(kernel, dict.fromkeys(reads, copy)))]


def _reading(kernel: Kernel, copies: Mapping[Load, Source]) -> Kernel:
    """`kernel`, with each of these loads reading its copy."""

    def change(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and old in copies:
            return Load(copies[old], tuple(args[:-1]), args[-1])
        return rebuild(old, args)

    return kernel.with_roots(rewrite(kernel.roots, change, enter=lambda x: x.reads))


def _stride(access: Load | Store, var: Expr, layouts: Layouts) -> float:
    buffer = access.source if isinstance(access, Load) else access.target
    return stride_hint(layouts.offset(buffer, access.index), var)


def _is_dense(load: Load, axis: int) -> bool:
    """Whether a long loop indexes `axis`, and no other part of `load`."""
    var, others = load.index[axis], (x for n, x in enumerate(load.args) if n != axis)
    is_long = isinstance(var, Var) and trip_count([var]) >= _MIN_LANES
    return is_long and all(var not in other.free for other in others)
