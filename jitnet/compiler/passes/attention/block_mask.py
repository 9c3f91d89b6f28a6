"""Summarizes an attention mask for each block of scores, so that a GPU's kernel can skip by it.

    where(m(i, j), s, -inf)    ->    where(some[I, J] and (every[I, J] or m(i, j)), s, -inf)

I and J number the blocks. The two tables add nothing to the mask, so any schedule may ignore them.
Affine conditions on the indices need no table, since the kernel bounds those itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from jitnet.compiler.analysis.attention import Attention, BackToBackGemm, matched
from jitnet.compiler.analysis.loops import bound_by, inner_loops
from jitnet.compiler.analysis.masks import BLOCK, LOWEST, is_affine, is_blockwise, strip_masks
from jitnet.compiler.ir.dtypes import BOOL, FLOAT32, is_float, is_integer
from jitnet.compiler.ir.expr import Apply, Const, Expr, Var, const, loads, variables
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_REASON = "it finds the blocks that attention's mask leaves"


def summarize_masks(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Puts a kernel that fills the tables ahead of a long attention with an irregular mask."""
    if not (isinstance(match := kernel.pattern, BackToBackGemm) and layouts.cost_model.is_simt):
        return None
    [key], query = match.pv.k, match.queries[-1]
    score, fill = (
        (match.score, LOWEST) if isinstance(match, Attention) else (match.pv.a, const(0, FLOAT32))
    )
    conditions, unmasked = strip_masks(score, fill)
    irregular = [x for x in conditions if _needs_table(x, query, key)]
    if not (
        irregular and isinstance(key.extent, Const) and key.extent.value >= OPTIONS.min_block_mask
    ):
        return None
    mask = build.all_of(irregular)
    blocks = _Blocks([var for var in (query, key) if var in mask.free])
    axes = [blocks.numbers.get(var, var) for var in variables(mask)]
    position = tuple(
        index.floordiv(x, const(BLOCK)) if x in blocks.numbers else x for x in variables(mask)
    )
    some, every = (Temporary(tuple(map(build.extent, axes)), BOOL) for _ in range(2))
    tables = [
        Store(table, (*axes,), build.all_of(blocks.summary(x, op) for x in irregular))
        for table, op in ((some, "maximum"), (every, "minimum"))
    ]
    tested = build.apply("or", build.load(every, position), mask)
    kept = (x for x in conditions if x not in irregular)
    new = build.apply(
        "where", build.all_of([*kept, build.load(some, position), tested]), unmasked, fill
    )
    keys = (
        var for loop in inner_loops(kernel) for var in bound_by(loop) if var.extent is key.extent
    )
    pairs = (substitute([score, new], {key: var}) for var in keys)
    done = {pair[0]: pair[1] for pair in pairs}
    return [
        *(Piece(x, _REASON) for x in (*blocks.kernels, over(axes, *tables))),
        Piece(matched(kernel.with_roots(rewrite(kernel.roots, done=done)))),
    ]


def _needs_table(condition: Expr, query: Var, key: Var) -> bool:
    is_regular = is_affine(condition, [query, key]) or is_blockwise(condition, [query, key])
    reads_floats = any(is_float(load.dtype) for load in loads(condition))
    return key in condition.free and not (is_regular or reads_floats)


class _Blocks:
    """Each of `loops` as a block's number, and a place within the block."""

    def __init__(self, loops: Sequence[Var]) -> None:
        self.numbers: dict[Expr, Expr] = {
            x: index.variable(index.ceildiv(x.extent, BLOCK)) for x in loops
        }
        self._stores = defaultdict[tuple[Var, ...], list[Store]](list)

    @property
    def kernels(self) -> list[Kernel]:
        """Those that the summaries read. Reductions over the same blocks share one."""
        return [over(axes, *stores) for axes, stores in self._stores.items()]

    def _reduced(self, op: str, term: Expr) -> Expr:
        """`term` over a block. A partial last block repeats its last index."""
        places = {var: index.variable(const(BLOCK)) for var in self.numbers if var in term.free}
        values = {
            var: index.minimum(add(mul(self.numbers[var], BLOCK), place), sub(build.extent(var), 1))
            for var, place in places.items()
        }
        total = build.reduce(op, places.values(), *substitute([term], values))
        axes = tuple(variables(total))
        stored = Temporary(tuple(axis.extent for axis in axes), total.dtype)
        self._stores[axes].append(Store(stored, axes, total))
        return build.load(stored, axes)

    def summary(self, condition: Expr, op: str) -> Expr:
        """Whether `condition` may hold in a block ("maximum"), or is sure to ("minimum").

        An equality of a query's and a key's label, as of documents, needs only their ranges.
        """
        match condition:
            case Apply("eq", sides) if is_integer(sides[0].dtype) and all(
                len(x.free & self.numbers.keys()) == 1 for x in sides
            ):
                ends = ("minimum", "maximum") if op == "maximum" else ("maximum", "minimum")
                pairs = (map(self._reduced, ends, pair) for pair in (sides, sides[::-1]))
                return build.all_of(build.apply("le", *pair) for pair in pairs)
        return self._reduced(op, condition)
