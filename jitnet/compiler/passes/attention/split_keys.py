"""Flash-decoding: splits the keys of an attention with few queries, so that it fills the device.

    y[h] = attention(q[h], k[h, :], v[h, :])
    ->  part[c, h], m[c, h], l[c, h] = attention, row max and row sum over the keys of chunk c
        y[h] = add(part[c, h] * l[c, h] * exp(m[c, h] - max(m[:, h])) for c), normalized

It reassociates the softmax. The chunks depend only on shapes, so results stay deterministic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.attention import (
    ROW_MAX,
    ROW_SUM,
    Attention,
    finite,
    match_back_to_back,
)
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.analysis.masks import LOWEST
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import Assert, Const, Expr, Load, Var, const
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Launch, Steps, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import expand_launches, over
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.compiler.target import CostModel

_REASON = "it is attention over one chunk of the keys"
_ZERO, _ONE = const(0, FLOAT32), const(1, FLOAT32)
_MAX_QUERIES = {False: 16, True: 32}  # that share their keys, on a CPU and on a GPU
_MAX_UNSPLIT = {False: 2, True: 4}  # chunks
_ENOUGH_HEADS = {False: 32, True: 256}  # in the whole batch


def split_keys(steps: Steps, cost_model: CostModel) -> Steps:
    """Replaces each attention that has too little parallel work by two kernels."""

    def split(launch: Launch) -> Steps | None:
        kernel = launch.kernel
        match = match_back_to_back(kernel)
        if not (isinstance(match, Attention) and _is_worthwhile(kernel, match, cost_model.is_simt)):
            return None
        partial, merge = _split(kernel, match, OPTIONS.key_chunk)
        if not isinstance(match_back_to_back(partial), Attention):
            return None
        return [replace(launch, kernel=partial, reason=_REASON), replace(launch, kernel=merge)]

    return expand_launches(split, steps)


def _is_worthwhile(kernel: Kernel, match: Attention, is_simt: bool) -> bool:
    keys, queries = match.pv.k[0].extent, match.queries
    heads = trip_count(axis for axis in kernel.axes if axis not in (*queries, *match.pv.n))
    are_few = all(isinstance(x.extent, Const) for x in queries)
    are_few &= trip_count(queries) <= _MAX_QUERIES[is_simt] and heads < _ENOUGH_HEADS[is_simt]
    is_short = isinstance(keys, Const) and keys.value <= _MAX_UNSPLIT[is_simt] * OPTIONS.key_chunk
    return are_few and not (is_short or match.has_dropout)


def _reduced(op: str, extent: Expr, term: Callable[[Expr], Expr]) -> Expr:
    var = index.variable(extent)
    return build.reduce(op, [var], term(var))


def _split(kernel: Kernel, match: Attention, size: int) -> tuple[Kernel, Kernel]:
    [key], length = match.pv.k, const(size)
    chunks = index.ceildiv(key.extent, size)
    chunk, rows = index.variable(chunks), [x for x in kernel.axes if x not in match.pv.n]

    def at(place: Expr) -> list[Expr]:
        """The score and the value of a key of the chunk. Those past the end are masked."""
        position = add(mul(chunk, length), place)
        is_real = index.at_least(key.extent, add(position, 1))
        score, value = _at_key([match.score, match.pv.b], key, position, is_real)
        return [build.apply("where", is_real, score, LOWEST), value]

    def exp_score(place: Expr) -> Expr:
        return build.apply("exp", build.apply("sub", at(place)[0], finite(row_max)))

    row_max = _reduced("maximum", length, lambda place: at(place)[0])
    row_sum = _reduced("add", length, exp_score)
    divisor = build.apply("where", build.apply("eq", row_sum, _ZERO), _ONE, row_sum)
    part = _reduced(
        "add",
        length,
        lambda x: build.apply("mul", build.apply("div", exp_score(x), divisor), at(x)[1]),
    )
    places = (*rows, chunk, *match.pv.n), (*rows, chunk), (*rows, chunk)
    stores = [
        Store(Temporary(tuple(map(build.extent, place)), FLOAT32), place, value)
        for place, value in zip(places, (part, row_max, row_sum), strict=True)
    ]
    partial = replace(over(places[0], *stores), is_flash=True, precision=kernel.precision)
    return partial, _merged(kernel, match, chunk, stores)


def _at_key(roots: Sequence[Expr], key: Var, position: Expr, is_real: Expr) -> list[Expr]:
    """`roots` at the key `position`, with only those loads masked that depend on it."""

    def masked(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load):
            return build.load(old.source, tuple(args[:-1]), build.all_of([args[-1], is_real]))
        if isinstance(old, Assert):
            excused = build.apply("or", build.apply("not", is_real), args[0])
            return build.asserted(excused, args[1], old.message)
        return rebuild(old, args)

    return rewrite(roots, masked, enter=lambda expr: key in expr.free, done={key: position})


def _merged(kernel: Kernel, match: Attention, chunk: Expr, stores: Sequence[Store]) -> Kernel:
    """`kernel`, with its softmax over the partial results."""
    chunks, stored = build.extent(chunk), [build.load(x.target, x.index) for x in stores]

    def weighted(number: Expr, has_values: bool) -> Expr:
        part, own_max, own_sum = substitute(stored, {chunk: number})
        gain = build.apply("exp", build.apply("sub", own_max, finite(row_max)))
        weight = build.apply("mul", gain, own_sum)
        return build.apply("mul", weight, part) if has_values else weight

    row_max = _reduced("maximum", chunks, lambda n: substitute(stored, {chunk: n})[1])
    states: dict[Expr, Expr] = {ROW_MAX: row_max}
    states[ROW_SUM] = _reduced("add", chunks, lambda n: weighted(n, False))
    scale, *statistics = substitute([match.normalizer, *match.statistics.values()], states)
    total = build.apply("mul", _reduced("add", chunks, lambda n: weighted(n, True)), scale)
    done = dict(zip(match.statistics, statistics, strict=True))
    done[match.pv.reduction] = build.apply("where", build.apply("eq", scale, _ZERO), _ZERO, total)
    merged = kernel.with_roots(rewrite(kernel.roots, done=done))
    return replace(merged, is_flash=False, precision=None)
