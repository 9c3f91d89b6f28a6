"""Keeps a GEMM's large constant B coming from memory at the full bandwidth.

With several tiles, those that use one panel prefetch the next. A single tile is bound by memory,
and one stream reaches only part of its bandwidth. So its K loop takes several parts of the panel in
turn, which the hardware prefetcher follows. If the panel is short or encoded, it prefetches several
pages in turn instead.
"""

from __future__ import annotations

from jitnet.backends.cpu.codegen.gemm.microkernel import MicroKernel
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import Const, Reduce, Var, const, serials
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_STREAMS = 8, 7, 6, 5, 4  # in order of preference


def interleaved(kernel: Kernel, panel_bytes: int) -> tuple[Kernel, int] | None:
    """`kernel` with its outermost K loop taking equal parts in turn, and their number."""
    match old := loops.inner_loops(kernel)[-1]:
        case Reduce(op, (Var(extent=Const(value=length)) as var, *inner), body):
            most = min(panel_bytes // OPTIONS.prefetch_stride, length // 2)
            if count := next((n for n in _STREAMS if n <= most and length % n == 0), None):
                step, part = (Var(next(serials), const(n)) for n in (length // count, count))
                [body] = substitute([body], {var: add(mul(part, step.extent), step)})
                new = Reduce(op, (step, part, *inner), body)
                return kernel.with_roots(rewrite(kernel.roots, done={old: new})), count
    return None


def prefetch_pages(emitter: MicroKernel, start: str, width: int) -> None:
    """For a single tile, each step of which reads `width` elements of the panel at `start`."""
    emitter.function.line(f"ahead = {start}")
    emitter.each_step = f"ahead = prefetch_pages(ahead, {width})"


def prefetch_next_panel(emitter: MicroKernel, start: str, size: int, width: int, rows: int) -> None:
    """Spreads the prefetch of the `size` elements at `start` over the task's tiles of `rows`.

    If the task turns out to have a single tile, that alternates between two streams.
    """
    function, width = emitter.function, max(width, 2)
    with function.within(0):
        function.line(f"tiles = udiv(m_stop - m_start + {rows - 1}, {rows})")
        function.line(f"pace = where(tiles > 1, udiv({width - 1}, tiles) + 1, {width // 2})")
        function.line(f"half = where(tiles > 1, 0, {size // 2})")
    function.line(f"ahead, stream = {start}, 0")
    emitter.each_step = "ahead, stream = prefetch(ahead, stream, pace), stream ^ half"
