"""Coalescing analysis: which loop has unit stride in memory, and its vector width."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cuda.targets import VECTOR
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Apply, Const, Expr, Load, Var, loads, variables
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.build import conjuncts

_WIDEST = 8


def accesses(kernel: Kernel) -> list[Load]:
    """The kernel's loads, and its stores as if they were loads. Private states are left out."""
    private = {store.target for store in kernel.stores if store.is_private}
    found = *(Load(s.target, s.index, TRUE) for s in kernel.stores), *loads(*kernel.roots)
    return [access for access in found if access.source not in private]


def bytes_of(access: Load) -> int:
    """The bytes that `access` moves in all."""
    return trip_count(variables(access)) * access.dtype.itemsize


def _along(found: Iterable[Load], var: Var) -> list[Load]:
    return [access for access in found if polynomials.stride(access.index[0], var) is ONE]


def traffic(found: Sequence[Load], var: Var | None) -> int:
    """The bytes that those accesses move which have unit stride along `var`."""
    return 0 if var is None else sum(map(bytes_of, _along(found, var)))


def is_gathered(found: Sequence[Load], var: Var) -> bool:
    """Whether most of the bytes that vary along `var` are not contiguous along it."""
    return sum(bytes_of(x) for x in found if var in x.free) > 2 * traffic(found, var)


def contiguous(found: Sequence[Load], loops: Sequence[Var]) -> Var | None:
    """The loop with the most unit-stride traffic, or None if there is none."""
    return max([None, *reversed(loops)], key=lambda var: traffic(found, var))


def ending_in(last: Var | None, loops: Sequence[Var]) -> list[Var]:
    """`loops`, with `last` innermost."""
    return sorted(loops, key=lambda var: var is last)


def width(found: Sequence[Load], var: Var, ragged: bool = False) -> int:
    """The vector width along `var`. It divides the extent, unless the tail may be `ragged`."""
    heaviest = max(_along(found, var), key=bytes_of, default=None)
    lanes = 1 if heaviest is None else min(VECTOR // heaviest.dtype.itemsize, _WIDEST)
    while not (ragged or index.is_multiple(var.extent, lanes)):
        lanes //= 2
    return lanes


def aligned_width(found: Sequence[Load], var: Var) -> int:
    """The vector width along `var` at which all of `found` are aligned, and masked as a whole."""
    starts = [polynomials.sub(access.index[0], var) for access in _along(found, var)]
    lanes = width(found, var)
    for condition in (x for access in found for x in conjuncts(access.mask) if var in x.free):
        is_bound = isinstance(condition, Apply) and condition.op == "nonnegative"
        gap = condition.args[0]
        match polynomials.stride(gap, var) if is_bound else None:
            case Const(1):
                starts.append(polynomials.sub(gap, var))
            case Const(-1):
                starts.append(polynomials.add(gap, var, 1))
            case _:
                return 1
    while not all(index.is_multiple(start, lanes) for start in starts):
        lanes //= 2
    return lanes


def store_width(kernel: Kernel, var: Var) -> int:
    """The vector width at which the stores of `kernel` can run along `var`."""
    return width(accesses(kernel), var) if can_vectorize(kernel, var) else 1


def vector_bytes(found: Sequence[Load], var: Var | None) -> int:
    """The bytes that a thread moves at once along `var`, in the heaviest access."""
    heaviest = max(_along(found, var), key=bytes_of, default=None) if var else None
    return width(found, var) * heaviest.dtype.itemsize if var and heaviest else 1


def vector_shape(loops: Sequence[Var], lanes: int = 1) -> list[Expr]:
    """The extents of `loops`, with the last counted in vectors of `lanes`."""
    shape = [index.maximum(var.extent, ZERO) for var in loops]
    return [*shape[:-1], *(index.ceildiv(length, lanes) for length in shape[-1:])]


def vectors(loops: Sequence[Var], lanes: int = 1) -> Expr:
    """How many vectors of `lanes` cover `loops`."""
    return polynomials.product(vector_shape(loops, lanes))
