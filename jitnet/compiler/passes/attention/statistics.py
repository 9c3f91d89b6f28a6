"""Finds the softmax statistics that attention's kernel must store, since others read them too.

m = max(S); l = sum(exp(S - m)); O = exp(S - m) / l @ V; lse = m + log(l)
->  O, m, l = attention(Q, K, V); lse = m + log(l)
"""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.analysis.attention import Attention, inline_nodes
from jitnet.compiler.analysis.loops import covers_once, loops_in
from jitnet.compiler.ir.expr import TRUE, Load, Var, loads
from jitnet.compiler.ir.graph import Compute
from jitnet.compiler.ir.kernel import Store
from jitnet.compiler.symbolic.rewriting import rewrite


def statistic_store(
    node: Compute, weights: Load, path: Sequence[Compute], match: Attention, axes: Sequence[Var]
) -> Store | None:
    """The store of `node` in a kernel over `axes`, if it is a function of a row's max and sum.

    The kernel computes `match`, by inlining `path` where it loads `weights`.
    """
    others = [x for x in path if x is not node]
    match [x for x in loads(inline_nodes(weights, others)) if x.source is node]:
        case [load] if load.mask is TRUE:
            rows, value = [x for x in axes if x not in match.pv.n], inline_nodes(load, path)
            [formula] = rewrite([value], done=dict(match.statistics))
            is_per_row = load.free == {*rows} and covers_once(load.index, node.shape, rows)
            if is_per_row and not loops_in(formula):
                return Store(node, load.index, value)
    return None
