"""Fusion legality and cost: the reasons for which a value is materialized and not inlined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from jitnet.compiler.analysis.contraction import as_contraction
from jitnet.compiler.analysis.grouped import as_grouped
from jitnet.compiler.analysis.loops import (
    bound_by,
    covers_once,
    is_costly,
    is_unwieldy,
    loops_in,
    subexpressions,
    trip_count,
)
from jitnet.compiler.analysis.segments import segments
from jitnet.compiler.ir.dtypes import BOOL, FLOAT32, is_float, is_half, is_integer
from jitnet.compiler.ir.expr import (
    TRUE,
    Apply,
    Expr,
    Fold,
    Load,
    Reduce,
    Var,
    loads,
    variables,
    walk_data,
)
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.fusion import lower
from jitnet.compiler.passes.fusion.group import Group
from jitnet.compiler.symbolic.rewriting import inline
from jitnet.compiler.symbolic.shape_env import estimate

Readers = Mapping[Group, Sequence[Load]]

_MAX_KERNEL_SIZE = 160  # expressions that read data; compile time grows with them
_MAX_DEQUANTIZATIONS = 2.5  # of each element, as by a 3 x 3 window of stride 2
_MAX_RECOMPUTES = 6  # times that a cheap element may be computed
_LONG_FORMULA, _SHORT_EPILOGUE = 32, 8  # expressions
_MAX_STORES = 8
_LARGE = 1 << 20  # elements, beside which one more small kernel does not count
_STREAMED = 1 << 23  # elements that do not stay in a GPU's cache
_HEAVY = 4  # transcendental functions that are faster in a kernel of their own
_FEW_ROWS = 256  # of a GEMM; with more, storing an operand costs little beside its use
_SHORT = 32  # iterations that one GPU thread may run serially
_LONG_LOOP = 8  # iterations that repay a costly value computed ahead of them
_NARROWER = "it is narrower than what it reads"


def _parts(node: Compute) -> list[Expr]:
    return list(walk_data([node.body]))


def _is_costly(node: Compute) -> bool:
    return len(_parts(node)) > _LONG_FORMULA or any(map(is_costly, subexpressions([node.body])))


def _steps(node: Compute) -> int:
    return trip_count(node.body.over) if isinstance(node.body, Reduce) else 1


def _work(node: Compute) -> int:
    steps = (trip_count(bound_by(loop)) for loop in loops_in(node.body))
    return estimate(*node.shape) * max(steps, default=1)


def _is_ragged(loops: Iterable[Expr]) -> bool:
    return any(isinstance(var, Var) and var.extent.reads for var in loops)


def _has_loops(parts: Sequence[Expr]) -> bool:
    return any(isinstance(part, Reduce | Fold) for part in parts)


def reason_to_materialize(node: Compute, readers: Readers) -> str | None:
    """Why `node` cannot be inlined into each of its consumers, or None if it can."""
    parts = _parts(node)
    if len(readers) > 1:
        if not _is_cheap_to_recompute(node, readers):
            return "several kernels read it"
        if (wide := _rounded(node)) and not _is_cheap_to_recompute(wide, readers):
            return _NARROWER
    reasons = (_reason_against(node, parts, group, reads) for group, reads in readers.items())
    return next(filter(None, reasons), None)


def _is_cheap_to_recompute(node: Compute, readers: Readers) -> bool:
    """Whether recomputing it loads no more than its materialized copy would."""
    size, parts, times = estimate(*node.shape), _parts(node), sum(map(len, readers.values()))
    large = [x for x in loads(node.body) if 2 * estimate(*source_of(x).shape) > size]
    # A GPU computes one exponential faster than it moves a float to its memory and back, as long as
    # no tensor core waits for it.
    is_summed = any(x.around and x.cost_model.is_simt for x in readers)
    is_streamed = is_summed and not any(x.k for x in readers) and size >= _STREAMED and times == 2
    is_short = len(parts) <= _LONG_FORMULA and sum(map(is_costly, parts)) == 1
    simple = not _has_loops(parts) and ((is_streamed and is_short) or not _is_costly(node))
    return simple and len(large) <= 1 and times <= _MAX_RECOMPUTES


def storing_consumer(node: Compute, readers: Readers) -> Group | None:
    """The first consumer of `node`, if that can compute it and also store it."""
    group = max(readers, key=lambda group: group.serial, default=None)
    if group is None or len(readers[group]) > 1 or len(segments(node)) > 1:
        return None
    [load], parts, kernel = readers[group], _parts(node), group.kernel
    plain = all(store.mask is TRUE and not store.combine for store in kernel.stores)
    if kernel.sequential or not plain or len(kernel.stores) >= _MAX_STORES:
        return None
    uses_all_axes = load.free >= set(kernel.axes) and not group.around
    if not (uses_all_axes or _has_loops(parts)) or not _covers_once(load, node, group):
        return None
    return None if _reason_against(node, parts, group, [load]) else group


def sharing_folds(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that take different results of one fold, which must not run once for each."""
    owners = defaultdict[object, list[Node]](list)
    for node in (node for node in nodes if isinstance(node, Compute)):
        for loop in (x for x in loops_in(node.body) if isinstance(x, Fold)):
            owners[loop, node.axes].append(node)
    return [node for sharing in owners.values() if len(sharing) > 1 for node in sharing]


def is_sibling(node: Compute, group: Group) -> bool:
    """Whether `group` has the very axes of `node`, and computes a part of it already."""
    kernel, parts = group.kernel, _parts(node)
    if not kernel.axes or kernel.axes != tuple(x for x in node.axes if isinstance(x, Var)):
        return False
    is_plain = (
        all(x.mask is TRUE and not x.combine for x in kernel.stores) and not kernel.sequential
    )
    reduces = group.k or group.needs_split or isinstance(node.body, Reduce)
    if not is_plain or reduces or len(segments(node)) > 1:
        return False
    shared = group.seen.intersection(parts)
    has_room = len(kernel.stores) < _MAX_STORES and len(group.seen) <= _MAX_KERNEL_SIZE
    return any(isinstance(x, Fold) for x in shared) or (bool(shared) and has_room)


def _covers_once(load: Load, node: Compute, group: Group) -> bool:
    """Whether the kernel's axes take `load` to each element of `node` exactly once."""
    is_plain = load.mask is TRUE and load.free <= set(group.kernel.axes)
    return is_plain and covers_once(load.index, node.shape, variables(load))


def _reason_against(
    node: Compute, parts: Sequence[Expr], group: Group, reads: Sequence[Load]
) -> str | None:
    if node.scope is not group.scope:
        return "a loop reads it"
    if any(load.free & group.k for load in reads):
        return None if _is_computed_when_packed(node, group, reads) else "a contraction reads it"
    if group.k and _quantizes(node):
        return _NARROWER
    if wide := _rounded(node):
        inlined = loads(*(inline(node, load.index, load.mask) for load in reads))
        own = [load for load in inlined if load.source is wide]
        if own and _reason_against(wide, _parts(wide), group, own):
            return _NARROWER
    if len(group.seen) + len(parts) * len(reads) > _MAX_KERNEL_SIZE and len(group.seen) > 1:
        return "its consumer has reached the size limit"
    if any(is_unwieldy(i) for load in reads for i in load.args):
        return "its consumer's index is too complex to compose with another"
    if _has_loops(parts):
        return _reason_against_reduction(node, group, reads)
    if len(segments(node)) > lower.MAX_SEGMENTS:
        return "it is a concatenation of many segments"
    size, axes = estimate(*node.shape), group.kernel.axes
    inner = [load for load in reads if not load.free.isdisjoint(group.around)]
    overlap = max((group.count(load.free) / size for load in inner), default=0)
    if overlap > 1.2 and not (overlap <= _MAX_DEQUANTIZATIONS and _dequantizes(node)):
        return "overlapping windows read it"
    if sum(group.count(load.free) for load in reads) > _MAX_RECOMPUTES * size:
        return "its elements are read many times"
    outer = (load.free for load in reads if load not in inner)
    work = sum(group.count(free if _is_hoisted(node, free, group) else axes) for free in outer)
    work = max([work, *(group.count(group.enclosing(load)) for load in inner)])
    if work > max(2 * size, 1 << 15) and _is_costly(node):
        return "it is costly, and its elements are read again"
    is_gather = any(i.reads for load in loads(node.body) for i in load.index)
    if is_gather and not group.cost_model.is_simt and work >= max(_LONG_LOOP * size, _LARGE):
        return "it is a gather, and its elements are read again"
    if (
        group.cost_model.is_simt
        and 1 < size <= work // 64
        and work >= _LARGE
        and _is_more_than_a_load(node, parts)
    ):
        return "it is small, and each thread would recompute it"
    return None


def _is_computed_when_packed(node: Compute, group: Group, reads: Sequence[Load]) -> bool:
    """Whether `node` is a large part of B, which a GEMM with few rows packs just once."""
    [load, *again], parts, size = reads, _parts(node), estimate(*node.shape)
    is_pointwise = not _has_loops(parts) and len(group.seen) + len(parts) <= _MAX_KERNEL_SIZE
    is_dense = all(x.dtype != BOOL and not any(i.reads for i in x.index) for x in loads(node.body))
    if again or not (group.gemm and group.cost_model.packs_b and is_pointwise and is_dense):
        return False
    if (
        size < OPTIONS.min_unstored_operand
        or group.count(load.free) > size
        or len(segments(node)) > 1
    ):
        return False
    old, new = (
        as_contraction(x, group.kernel.axes) for x in (group.gemm, group.gemm_with(node, load))
    )
    if not (old and new and is_float(node.dtype)):
        return False
    return new.a is old.a and not new.is_prepacked and trip_count(new.m) <= _FEW_ROWS


def _quantizes(node: Compute) -> bool:
    """Whether `node` rounds computed floats to bytes, so that it is the cheaper one to store."""
    is_byte = is_integer(node.dtype) and node.dtype.itemsize == 1
    return is_byte and any(isinstance(x, Compute) and is_float(x.dtype) for x in node.sources)


def _dequantizes(node: Node, steps: int = 3) -> bool:
    """Whether a few cheap `steps` widen bytes to `node`, so that those are the cheaper to store."""
    if not (steps and isinstance(node, Compute) and node.dtype.itemsize > 1) or _is_costly(node):
        return False
    match [x for x in node.sources if x.shape == node.shape]:
        case [source] if not _has_loops(_parts(node)):
            is_byte = is_integer(source.dtype) and source.dtype.itemsize == 1
            return is_byte or _dequantizes(source, steps - 1)
    return False


def _rounded(node: Compute) -> Compute | None:
    """The large value that `node` rounds to 16 bits, if any. If one of the two must be
    stored, it should be `node`."""
    if not is_half(node.dtype) or estimate(*node.shape) < OPTIONS.min_rounded_result:
        return None
    wide = (x for x in node.sources if isinstance(x, Compute) and x.dtype == FLOAT32)
    return next((x for x in wide if x.shape == node.shape), None)


def runs_on_integers(node: Node, group: Group, reads: Sequence[Load]) -> bool:
    """Whether `group` is a quantized GEMM, and `node` a step from the bytes of A to its values."""
    if not (group.gemm and node.scope is group.scope):
        return False
    if len(reads) > 1 or reads[0].free.isdisjoint(group.k):
        return False
    gemm = as_contraction(group.gemm, group.kernel.axes)
    found = gemm and group.cost_model.as_integer_gemm(group.kernel, gemm)
    return bool(found and node in found.a.through)


def _is_more_than_a_load(node: Compute, parts: Sequence[Expr]) -> bool:
    divides = any(isinstance(part, Apply) and part.op in ("div", "sqrt") for part in parts)
    return divides or len(loads(node.body)) > 1


def _statistics(node: Compute) -> list[Compute]:
    """The reductions of the same size from which `node` is computed, pointwise."""
    found, size = [node], estimate(*node.shape)
    for own in found:
        sources = () if isinstance(own.body, Reduce) else own.sources
        new = (x for x in sources if isinstance(x, Compute) and estimate(*x.shape) == size)
        found += [x for x in new if x not in found][: _LONG_FORMULA - len(found)]
    return [x for x in found if isinstance(x.body, Reduce)]


def _is_hoisted(node: Compute, free: frozenset[Expr], group: Group) -> bool:
    """Whether `node`, read over `free`, is hoisted out of the kernel's other loops."""
    axes = group.kernel.axes
    if group.cost_model.is_simt:  # a row's threads compute its statistics together
        is_row = bool(free) and free == {*axes[: len(free)]} and len(free) < len(axes)
        splits = group.cost_model.needs_split_reduction
        return is_row and not any(splits(x.body, estimate(*x.shape)) for x in _statistics(node))
    inner = {*takewhile(lambda axis: axis not in free, reversed(axes))}
    # A short innermost loop saves too little if an outer one repeats the node.
    is_amortized = group.count(inner) >= _LONG_LOOP or free | inner >= {*axes}
    is_row = not inner and group.count(free) >= _SHORT and group.count(axes) >= _LARGE
    return (len(free) <= 1 and not is_row) or (bool(inner) and is_amortized)


def _is_gemm(expr: Expr, axes: Sequence[Expr]) -> bool:
    return bool(as_grouped(expr, axes) or as_contraction(expr, axes))


def _crosses(node: Compute, group: Group) -> bool:
    """Whether `node` reduces the rows of an operand and `group` its columns, or the reverse."""

    def reduced(load: Load, axes: Sequence[Expr]) -> list[bool]:
        return [not i.free <= {*axes} for i in load.index]

    own = {x.source: reduced(x, node.axes) for x in loads(node.body) if len(x.free) > 1}
    others = (x for x in group.seen if isinstance(x, Load) and not x.free.isdisjoint(group.around))
    return any(own.get(x.source) not in (None, reduced(x, group.kernel.axes)) for x in others)


def _reason_against_reduction(node: Compute, group: Group, reads: Sequence[Load]) -> str | None:
    load, kernel = reads[0], group.kernel
    axes, enclosing = frozenset(kernel.axes), group.enclosing(load)
    is_repeated = len(reads) > 1 or load.free & group.rebound  # each might round differently
    if is_repeated or load.mask is not TRUE or any(i.reads for i in load.index):
        return "its elements are read in several places"
    if group.count(enclosing) > estimate(*node.shape):
        return "its elements are read again"
    if group.k:
        return "its consumer is already a contraction"
    if group.needs_split:
        return "its consumer is a split reduction"
    is_nested = not enclosing.isdisjoint(group.around) and _steps(node) > _SHORT
    if group.cost_model.is_simt and (is_nested or kernel.sequential):
        return "its consumer would reduce it in a single thread"
    if group.around and _work(node) > _LARGE and _crosses(node, group):
        return "its consumer reduces the same operand along another axis"
    if kernel.sequential and _work(node) > _LARGE:
        return "its consumer runs serially"
    if is_nested and group.cost_model.underutilizes(group.count(axes), _work(node)):
        return "its consumer has too few elements to share among threads"
    inner = {var for loop in loops_in(node.body) for var in bound_by(loop)}
    if group.around and _is_ragged(inner) != _is_ragged(group.around) and _work(node) > _LARGE:
        return "a loop of varying length would keep the other from being vectorized"
    if _is_gemm(node.body, node.axes):
        if group.around or kernel.sequential or not load.free >= axes or len(kernel.stores) > 2:
            return "a contraction fuses only with a pointwise epilogue"
        if not _is_gemm(inline(node, load.index), kernel.axes):
            return "its consumer mixes its M and N axes"
        is_heavy = sum(map(is_costly, group.seen)) >= _HEAVY and estimate(*node.shape) >= _LARGE
        if is_heavy and group.cost_model.is_simt:
            return "its epilogue would keep the tensor cores waiting"
    elif group.cost_model.needs_split_reduction(node.body, estimate(*node.shape)):
        # The kernel that adds up the parts can take a short epilogue, like a mean's division.
        is_short = len(group.seen) <= _SHORT_EPILOGUE and len(kernel.stores) == 1
        if group.around or kernel.sequential or not (is_short and load.free >= axes):
            return "it is long enough for a split reduction"
    elif not enclosing >= axes:
        rows = enclosing & axes
        if kernel.sequential or group.rows not in (None, rows):
            return "its consumer reduces along other axes"
        if group.cost_model.underutilizes(group.count(rows), group.count(axes - rows)):
            return "its rows are too few to share among threads"
        is_row = any(x.index and x.index[-1].free & inner for x in loads(node.body))
        is_across = kernel.axes[-1] in rows and group.count(axes) >= OPTIONS.min_streamed
        if group.cost_model.is_simt and is_row and is_across:
            return "its consumer would store across the rows that it reduces"
    return None
