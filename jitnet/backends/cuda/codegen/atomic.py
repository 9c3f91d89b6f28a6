"""The schedule for a scatter of integers: a thread for each update, which applies it atomically."""

from __future__ import annotations

from contextlib import ExitStack

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.compiler.analysis.scatters import is_atomic, is_scatter
from jitnet.compiler.ir.expr import Var, loads
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic.rewriting import substitute

_THREADS = 256


def schedule(kernel: Kernel) -> CudaEmitter | None:
    """Emits the kernel, if it is such a scatter. A thread loops over a ragged range by itself."""
    if not (is_scatter(kernel) and is_atomic(kernel)):
        return None
    axes = [axis for axis in kernel.axes if axis not in kernel.ragged]
    axes = coalescing.ending_in(coalescing.contiguous(loads(*kernel.roots), axes), axes)
    emitter, number = CudaEmitter.flat(kernel, _THREADS, coalescing.vectors(axes))
    roots = substitute(kernel.roots, emitter.position("i", axes, number))
    value, mask, offset, *ragged = roots
    emitter.expect([*roots, value, offset])
    with ExitStack() as nest:
        for var in (x for x in ragged if isinstance(x, Var)):
            nest.enter_context(emitter.loop(var, emitter.function.fresh("k")))
        update, [store] = emitter.value(value), kernel.stores  # its check runs under any mask
        with emitter.only_if(mask):
            address = f"at({emitter.pointer(store.target)}, {emitter.value(offset)})"
            emitter.function.line(f"atomic_{store.combine}({address}, {update})")
    return emitter
