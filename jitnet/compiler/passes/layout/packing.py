"""Operand packing: copies a contraction's operand first, in the type and layout that suit it.

    y[i, f] = add((x[c, i + r - 1] if inside) * w[f, c, r] for c, r)
    ->  t[c, j] = x[c, j - 1] if inside                        with c innermost
        y[i, f] = add(t[c, i + r] * w[f, c, r] for c, r)

It is safe for a load whose indices read no data and have known bounds, and whose mask, if it has
one, only pads with zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import gemm_of, match_depthwise
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Var
from jitnet.compiler.ir.graph import Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.flatten import assign_strides
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import Operand

_MIN_TAPS = 16  # of a window, which then repay a padded copy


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
    found = packed_copy(
        load, *loops, lambda x, _: build.cast(x, wanted.dtype), wanted.multiple, wanted.has_halo
    )
    if not found:
        return None
    roots = rewrite(kernel.roots, done={value: build.cast(found[1], value.dtype)})
    return [found[0], Piece(matched(kernel.with_roots(roots)))]


def pad_windows(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """On the CPU, copies a depthwise convolution's image with its padding, if the window is large
    and slides along the contiguous axis, where every tap would be a masked load."""
    if layouts.cost_model.is_simt or not (conv := match_depthwise(kernel)):
        return None
    loops = [*kernel.axes, *conv.k]
    for value in conv.a, conv.b:
        if not (load := packable_load(value)) or load.mask is TRUE:
            continue
        steps = layouts.distances(load.source, load.index)
        slides = any(steps.get(var) == 1 for var in load.mask.free)
        is_reused = trip_count(loops) >= _MIN_TAPS * estimate(*source_of(load).shape)
        if slides and is_reused and (found := packed_copy(load, loops, (), None, lambda x, _: x)):
            copying, padded = found
            return [copying, Piece(kernel.with_roots(rewrite(kernel.roots, done={load: padded})))]
    return None


def packing_piece(copying: Kernel) -> Piece:
    """A copy that is laid out in the order of its loops."""
    return Piece(copying, "it packs an operand of the next kernel", resume_at=assign_strides)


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
    has_halo: bool = True,
) -> tuple[Piece, Expr] | None:
    """A kernel that copies all that the loops read by `load`, and the load of that copy.

    `element` gives each value from the source's, which is zero in the padding, and from the
    condition that it is not padding. The copy is contiguous `along` an axis, by default one of `k`,
    which is padded to a `multiple`. Without a halo it leaves the padding out, and stays masked.
    """
    source, position = source_of(load), load.index
    if not (box := bounding_box(load, {*outer, *k}, range(len(position)))):
        return None
    for n, (i, length) in enumerate(zip(position, source.shape, strict=True)):
        if not (has_halo or build.inside([i], [length]) is TRUE):
            box[n] = ZERO, length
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
    return piece, Load(copy, tuple(map(sub, position, lows)), TRUE if has_halo else load.mask)
