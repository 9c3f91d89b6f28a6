"""Splits a fold that selects by a running extreme, as an argmin does, among a GPU's threads.

    fold((min(best, f(j)), where(f(j) < best, j, at)) for j)
    ->  that fold over each chunk of j, and then over the chunks

The result is exact, for ties and NaN too: a chunk's selection holds if the term that made it still
wins against the chunks before.
"""

from __future__ import annotations

import math
from dataclasses import replace

from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import Apply, Carry, Expr, Fold, FoldResult, Var, While, const, serials
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Launch, Step, Steps, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches, over
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.target import CostModel

_MIN_CHUNKS, _MAX_CHUNKS = 8, 256
_WAVES = 4  # of threads that fill the GPU, since each takes several rows


def split_selections(steps: Steps, cost_model: CostModel) -> Steps:
    """Replaces each launch of one such fold that is long, and has too few rows to fill the GPU."""
    return expand_launches(lambda launch: _split(launch, _WAVES * cost_model.threads), steps)


def _split(launch: Launch, threads: int) -> list[Step] | None:
    kernel = launch.kernel
    match [x for x in inner_loops(kernel) if isinstance(x, Fold)]:
        case [While()]:
            return None
        case [fold] if not kernel.sequential and fold.free <= {*kernel.axes}:
            axes, length = [axis for axis in kernel.axes if axis in fold.free], fold.counter.extent
        case _:
            return None
    chunks = _MIN_CHUNKS * trip_count([fold.counter]) // OPTIONS.min_chunked_scan
    most = min(threads // trip_count(axes), chunks, _MAX_CHUNKS)
    if most < _MIN_CHUNKS or not length.is_size or not (term := _compared_term(fold)):
        return None
    count = floor_power_of_two(most)
    size, chunk = index.ceildiv(length, count), index.variable(const(count))
    step = index.variable(index.minimum(size, sub(length, mul(chunk, size))))
    inner = _with_winning_terms(fold, term)
    if not isinstance(step, Var):
        return None
    yields = substitute(inner.yields, {fold.counter: add(mul(chunk, size), step)})
    inner, position = Fold(step, inner.states, inner.initial, (*yields,)), (chunk, *axes)
    partials = [Temporary((*map(build.extent, position),), x.dtype) for x in inner.states]
    launches = LaunchBuilder(launch.origins, "it holds the partial results of a split reduction")
    launches.add(
        over(position, *(Store(x, position, FoldResult(inner, n)) for n, x in enumerate(partials)))
    )
    assert isinstance(chunk, Var)
    outer = _over_chunks(fold, term, chunk, [build.load(x, position) for x in partials])
    launches.add(
        replace(launch, kernel=kernel.with_roots(rewrite(kernel.roots, done={fold: outer})))
    )
    return launches.steps


def _compared_term(fold: Fold) -> Expr | None:
    """The float whose running extreme is one state, if all states select by comparing the two."""
    match [x for x in fold.yields if isinstance(x, Apply) and x.op == "where"]:
        case [Apply(args=(Apply("lt" | "le", pair), _, _)), *_] if is_float(pair[0].dtype):
            is_min = pair[1] in fold.states
            term, best = pair if is_min else pair[::-1]
        case _:
            return None

    def selects(state: Expr, update: Expr) -> bool:
        match update:
            case Apply("where", (Apply("lt" | "le", own), new, old)) if (
                own == pair and old is state
            ):
                return new is term if state is best else new.free.isdisjoint(fold.states)
            case Apply(op, args) if state is best and {*args} == {*pair}:
                return op == ("minimum" if is_min else "maximum")
        return False

    is_pure = best in fold.states and term.free.isdisjoint(fold.states)
    return term if is_pure and all(map(selects, fold.states, fold.yields)) else None


def _conditions(fold: Fold) -> list[Expr]:
    """The distinct comparisons by which the states select."""
    selections = (x for x in fold.yields if isinstance(x, Apply) and x.op == "where")
    return list(dict.fromkeys(x.args[0] for x in selections))


def _with_winning_terms(fold: Fold, term: Expr) -> Fold:
    """`fold`, with a state for each comparison: the last term for which it held, or else NaN."""
    states = {condition: Carry(next(serials), term.dtype) for condition in _conditions(fold)}
    yields = (build.apply("where", condition, term, x) for condition, x in states.items())
    initial = [const(math.nan, term.dtype)] * len(states)
    return Fold(
        fold.counter,
        (*fold.states, *states.values()),
        (*fold.initial, *initial),
        (*fold.yields, *yields),
    )


def _over_chunks(fold: Fold, term: Expr, chunk: Var, partials: list[Expr]) -> Fold:
    """`fold` over the chunks, each of which ended with the states `partials`."""
    winners = dict(zip(_conditions(fold), partials[len(fold.states) :], strict=True))

    def updated(state: Expr, update: Expr, partial: Expr) -> Expr:
        assert isinstance(update, Apply)
        if update.op != "where":
            return build.apply(update.op, state, partial)
        [wins] = rewrite(update.args[:1], done={term: winners[update.args[0]]})
        return build.apply("where", wins, partial, state)

    return Fold(
        chunk, fold.states, fold.initial, tuple(map(updated, fold.states, fold.yields, partials))
    )
