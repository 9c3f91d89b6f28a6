"""What the depthwise-convolution schedules share: matching the sum, and unrolling its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jitnet.backends.codegen.emitter import Emitter
from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.ir.expr import TRUE, Apply, Expr, Reduce
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic.rewriting import substitute


def weighted_sum(kernel: Kernel) -> Reduce | None:
    """The kernel's only reduction, if it is a sum of `a * b` that varies along every axis."""
    if kernel.sequential or any(s.mask is not TRUE or s.combine for s in kernel.stores):
        return None
    match inner_loops(kernel):
        case [Reduce("add", _, Apply("mul")) as reduction] if reduction.free >= {*kernel.axes}:
            return reduction
    return None


def unroll_outputs(
    emitter: Emitter, kernel: Kernel, outputs: Sequence[Mapping[Expr, Expr]]
) -> tuple[list[Reduce], list[Store]] | None:
    """The sums and the stores of `kernel` at each of `outputs`, which give values to its axes.

    Returns None if one sum lies wholly in the padding, and so was folded away.
    """
    [reduction] = (x for x in inner_loops(kernel) if isinstance(x, Reduce))
    clones = [substitute([reduction], output)[0] for output in outputs]
    sums = [x for x in clones if isinstance(x, Reduce) and len(x.over) == len(reduction.over)]
    if len(set(sums)) < len(outputs):
        return None
    kernels = [kernel.with_roots(substitute(kernel.roots, output)) for output in outputs]
    emitter.expect([root for clone in kernels for root in clone.roots])
    return sums, [store for clone in kernels for store in clone.stores]
