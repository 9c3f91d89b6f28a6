"""Vectorization legality: which loops may run across the lanes of a tile."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.analysis.loops import bound_by, subexpressions
from jitnet.compiler.ir.expr import Carry, Expr, Var
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import polynomials


def has_uniform_bounds(roots: Sequence[Expr], var: Var) -> bool:
    """Whether every inner loop would have the same trip count in all lanes of `var`."""
    lengths = (inner.extent for part in subexpressions(roots) for inner in bound_by(part))
    return not any(free is var or isinstance(free, Carry) for n in lengths for free in n.free)


def can_vectorize(kernel: Kernel, axis: Var) -> bool:
    """Whether `axis` is parallel, with uniform inner loops and store masks, and affine stores."""
    strides = (polynomials.stride(store.index[0], axis) for store in kernel.stores)
    affine = all(stride is not None and stride.is_size for stride in strides)
    masked = any(axis in store.mask.free for store in kernel.stores)
    is_parallel = axis not in kernel.sequential
    return is_parallel and affine and not masked and has_uniform_bounds(kernel.roots, axis)
