"""Pads the rows of an intermediate to whole vectors, if a large GEMM reads it.

    t[i, j] = f(x[i, j]) for j < 50257; y = t @ w    ->    the same, with t in rows of 50264

A GPU loads tiles in aligned vectors, so layout would otherwise copy such an operand for each GEMM.
The padding is never written or used.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from jitnet.compiler.analysis.contraction import match_contraction
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, Source, Var, const, loads
from jitnet.compiler.ir.graph import Compute, Node, Temporary
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Steps, launches, map_kernels
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

_VECTOR = 16  # bytes


def pad_rows(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Gives each such operand a buffer with a longer last axis."""
    kept = {
        *outputs,
        *(x for step in steps if isinstance(step, HostLoop) for x in step.loop.sources),
    }
    operands = (x for launch in launches(steps) for x in _uneven_operands(launch.kernel))
    padded: dict[Source, Node] = {x: y for x, y in operands if x not in kept}

    def moved(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and old.source in padded:
            return Load(padded[old.source], tuple(args[:-1]), args[-1])
        return rebuild(old, args)

    def changed(kernel: Kernel) -> Kernel:
        if any(load.source in padded for load in loads(*kernel.roots)):
            kernel = kernel.with_roots(rewrite(kernel.roots, moved, enter=lambda x: x.reads))
        stores = (replace(x, target=padded.get(x.target, x.target)) for x in kernel.stores)
        return replace(kernel, stores=tuple(stores))

    return map_kernels(changed, steps) if padded else steps


def _uneven_operands(kernel: Kernel) -> Iterator[tuple[Compute, Temporary]]:
    """The operands of a large GEMM whose rows are not whole vectors, each with a padded buffer."""
    gemm = match_contraction(kernel)
    if not gemm or min(map(trip_count, (gemm.m, gemm.n, gemm.k))) < OPTIONS.large_gemm_side:
        return
    for operand in gemm.a, gemm.b:
        match build.unwidened(operand):
            case Load(Compute(scope=None) as node, (_, *_, Var(extent=Const() as row)), mask):
                spare = -row.value % (_VECTOR // node.dtype.itemsize)
                is_whole_row = mask is TRUE and row is node.shape[-1]
                if spare and is_whole_row and row.value >= OPTIONS.large_gemm_side:
                    shape = (*node.shape[:-1], const(row.value + spare))
                    yield node, Temporary(shape, node.dtype, origin=node.origin)
