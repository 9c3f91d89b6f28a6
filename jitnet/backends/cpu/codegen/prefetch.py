"""Software prefetching of the rows that an index array chooses, which hardware cannot predict.

y[i, f] += x[col[e], f]    ->    prefetch x[col[e + 16], f], and then the same
"""

from __future__ import annotations

from jitnet.compiler.ir.expr import ONE, TRUE, Apply, Expr, Load, Var, loads, variables
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

LINE = 64
"""The bytes in a cache line."""

_AHEAD = 16  # entries of the index array
_CACHED = 2 << 20  # bytes; a smaller table mostly stays in L2


def later_offset(access: Load, across: Var) -> Expr | None:
    """The offset of a later row of `access`, which is contiguous along `across`, if that pays."""
    [offset] = access.index
    serial = [var for var in variables(offset) if var is not across]
    if not (serial and across.extent.is_size) or _table_bytes(access) < _CACHED:
        return None
    later: dict[Expr, Expr] = {x: y for x in loads(offset) if (y := _later_entry(x, serial[-1]))}
    [ahead] = rewrite([offset], done=later)
    has_same_loops = ahead.free <= offset.free  # not so if an entry is also a ragged loop's bound
    return ahead if ahead is not offset and has_same_loops else None


def _table_bytes(access: Load) -> int:
    """An estimate of the span that the index array chooses from, by the bound on its values."""
    terms = polynomials.terms(access.index[0]).items()
    stride = max(
        k * estimate(*(x for x in atoms if x.is_size))
        for atoms, k in terms
        if any(x.reads for x in atoms)
    )
    gaps = (polynomials.terms(gap).items() for gap in _gaps(access.mask) if gap.reads)
    sizes = ({atoms: k for atoms, k in gap if all(x.is_size for x in atoms)} for gap in gaps)
    rows = max((estimate(polynomials.from_terms(x), symbol=_CACHED) for x in sizes), default=0)
    return rows * stride * access.dtype.itemsize


def _gaps(mask: Expr) -> list[Expr]:
    """The values that `mask` requires to be nonnegative."""
    conditions = build.conjuncts(mask)
    return [x.args[0] for x in conditions if isinstance(x, Apply) and x.op == "nonnegative"]


def _later_entry(entry: Load, step: Var) -> Expr | None:
    """A load of the index array further on, or None unless that provably stays within it."""
    [offset] = entry.index
    is_direct = not any(step in inner.free for inner in loads(*entry.args))
    if not is_direct or polynomials.stride(offset, step) is not ONE:
        return None
    if (last := intervals.symbolic_bound(offset, upper=True)) is None:
        # Nothing else bounds the offset, so the mask holds the whole bounds check.
        is_checked = any(add(gap, offset).is_size for gap in _gaps(entry.mask))
        return substitute([entry], {step: add(step, _AHEAD)})[0] if is_checked else None
    atoms = polynomials.atoms(offset)
    is_box = all((isinstance(x, Var) and x.extent.is_size) or x.is_size for x in atoms)
    if entry.mask is TRUE and is_box:  # the kernel itself reads `last`
        return Load(entry.source, (index.minimum(add(offset, _AHEAD), last),), TRUE)
    return None
