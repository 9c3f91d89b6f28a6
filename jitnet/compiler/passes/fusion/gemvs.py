"""GEMV fusion: a decoder's layer is bound by the latency of its kernels, so it gets fewer.

    t = rms_norm(x); g = t @ w; y = silu(g) * (t @ v)    ->    y = silu(t @ w) * (t @ v), t inlined

A GEMV of one row takes in the GEMV that only its epilogue reads. It also computes its operand, if
that is a norm of the row: each group of threads reads the whole row anyway.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.analysis.contraction import Contraction, Gemvs, gemm_of
from jitnet.compiler.analysis.loops import asserts_in, inner_loops, trip_count
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import TRUE, Expr, Load, Reduce, Source, Var, loads
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Kernel, Launch, Steps
from jitnet.compiler.passes.in_place.accesses import Access
from jitnet.compiler.passes.launch_builder import Inlining, outlined
from jitnet.compiler.symbolic.renaming import Renaming
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.target import CostModel

_MAX_WEIGHTS = 1 << 25  # with more, computing the norm in each group costs more than a launch
_MAX_DISTANCE = 8  # launches


class _Open(NamedTuple):
    """A flat launch with nodes for its buffers and fresh variables, so that it can merge."""

    launch: Launch
    kernel: Kernel
    gemms: tuple[Contraction, ...]


def fuse_gemvs(steps: Steps, visible: Collection[Node], cost_model: CostModel) -> Steps:
    """Merges among flat `steps`, whose patterns are recorded. The `visible` nodes stay stored."""
    launches = ((n, x) for n, x in enumerate(steps) if isinstance(x, Launch))
    gemvs = {n: _opened(x) for n, x in launches if _is_gemv(x.kernel, cost_model)}
    if not gemvs:
        return steps
    items, users = [Access(step) for step in steps], defaultdict[Node, list[int]](list)
    for n, item in enumerate(items):
        for node in item.reads | item.writes:
            users[node].append(n)
    dropped, changed = set[int](), set[int]()
    for n, item in reversed(list(enumerate(items))):
        if not isinstance(item.step, Launch) or len(item.step.kernel.stores) > 1:
            continue
        [node] = item.writes
        first, *readers = (x for x in users[node] if x not in dropped)
        if first != n or node in visible or not readers or not gemvs.keys() >= {*readers}:
            continue
        later = items[n + 1 : readers[-1] + 1]
        if len(later) > _MAX_DISTANCE or any(x.writes & {node, *item.reads} for x in later):
            continue
        own, others = gemvs.get(n) or _opened(item.step), [gemvs[x] for x in readers]
        if merged := _with_gemv(own, others) if own.gemms else _with_norm(own, others):
            gemvs.update(zip(readers, merged, strict=True))
            dropped.add(n)
            changed.update(readers)
            users |= {source: sorted({*users[source], *readers}) for source in item.reads}
    kept = (n for n in range(len(steps)) if n not in dropped)
    return [_closed(gemvs[n]) if n in changed else steps[n] for n in kept]


def _is_gemv(kernel: Kernel, cost_model: CostModel) -> bool:
    gemm = None if kernel.counters else gemm_of(kernel)
    return bool(gemm and not gemm.m and cost_model.is_gemv(kernel, gemm))


def _rewritten(gemm: Contraction, roots: Sequence[Expr]) -> Contraction:
    total, a, b, *n = roots
    assert isinstance(total, Reduce)
    return replace(gemm, reduction=total, a=a, b=b, n=tuple(x for x in n if isinstance(x, Var)))


def _roots(gemm: Contraction) -> list[Expr]:
    return [gemm.reduction, gemm.a, gemm.b, *gemm.n]


def _opened(launch: Launch) -> _Open:
    inlining, gemm = Inlining(launch), gemm_of(launch.kernel)
    gemms = (_rewritten(gemm, inlining.exprs(_roots(gemm))),) if gemm else ()
    return _Open(launch, inlining.kernel(), gemms)


def _closed(found: _Open) -> Launch:
    launch = outlined(found.launch, found.kernel, names := Renaming())
    gemms = tuple(_rewritten(x, names.exprs(_roots(x))) for x in found.gemms)
    loops = inner_loops(launch.kernel)
    statistics = tuple(x for x in loops if isinstance(x, Reduce) and not x.free)
    return replace(launch, kernel=replace(launch.kernel, pattern=Gemvs(gemms, statistics)))


def _inlined(producer: _Open, reader: _Open, done: dict[Expr, Expr]) -> _Open:
    kernel = reader.kernel.with_roots(rewrite(reader.kernel.roots, done=done))
    gemms = tuple(_rewritten(x, rewrite(_roots(x), done=done)) for x in reader.gemms)
    origins = tuple(dict.fromkeys((*producer.launch.origins, *reader.launch.origins)))
    return _Open(replace(reader.launch, origins=origins), kernel, gemms)


def _loads_of(node: Source, *roots: Expr) -> list[Expr]:
    return [load for load in loads(*roots) if load.source is node]


def _with_gemv(first: _Open, readers: list[_Open]) -> list[_Open] | None:
    """The only reader of `first`, with that in its epilogue."""
    [second, *others], [store], [own, *more] = readers, first.kernel.stores, first.gemms
    gemm = second.gemms[0]
    loops, theirs = (*first.kernel.axes, *own.k), (*second.kernel.axes, *gemm.k)
    if others or more or len(second.gemms) > 1 or store.mask is not TRUE:
        return None
    if [x.extent for x in loops] != [x.extent for x in theirs] or len(own.k) != len(gemm.k):
        return None
    shared = dict[Expr, Expr](zip(loops, theirs, strict=True))
    *roots, value, at = rewrite([*_roots(own), store.value, *store.index], done=shared)
    own, load = _rewritten(own, roots), Load(store.target, (at,), TRUE)
    is_alike = own.a is gemm.a and own.n == gemm.n and own.is_encoded == gemm.is_encoded
    if not is_alike or _loads_of(store.target, *second.kernel.roots) != [load]:
        return None
    merged = _inlined(first, second, {load: value})
    return [merged._replace(gemms=(own, *merged.gemms))]


def _with_norm(norm: _Open, readers: list[_Open]) -> list[_Open] | None:
    """The `readers`, each computing `norm` for its A."""
    kernel, [store] = norm.kernel, norm.kernel.stores
    loops, length = inner_loops(kernel), trip_count(kernel.axes)
    is_row = store.index == kernel.axes and store.mask is TRUE and not store.combine
    if not (is_row and loops) or kernel.sequential or kernel.counters or asserts_in(kernel):
        return None
    if not all(_is_statistic(x, kernel.axes[0]) for x in loops):
        return None
    gemms = [gemm for reader in readers for gemm in reader.gemms]
    weights = sum(trip_count((*x.n, *x.k)) for x in gemms)
    if weights > _MAX_WEIGHTS or any(trip_count(x.k) != length for x in gemms):
        return None
    merged = []
    for reader in readers:
        a = reader.gemms[0].a
        match _loads_of(store.target, *reader.kernel.roots):
            case [Load(_, (at,), mask) as load] if mask is TRUE and load in loads(a):
                [value] = substitute([store.value], {kernel.axes[0]: at})
                merged.append(_inlined(norm, reader, {load: value}))
            case _:
                return None
    return merged


def _is_statistic(loop: Expr, axis: Var) -> bool:
    """Whether `loop` reduces a whole row, with no gather."""
    if not isinstance(loop, Reduce) or loop.free or loop.dtype != FLOAT32:
        return False
    is_dense = not any(i.reads for load in loads(loop) for i in load.index)
    return is_dense and [var.extent for var in loop.over] == [axis.extent]
