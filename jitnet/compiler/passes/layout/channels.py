"""Lays out those results of convolutions that should not follow the first kernel to write them.

A result stays channels-first if the norm after it could not vectorize channels. That is so for
small groups of channels, and where the norm writes a row-major output. The GEMM then transposes its
tiles once, in registers, and the norm's passes are all contiguous.

Otherwise a concatenation that a convolution writes a part of is channels-last, as that one prefers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from jitnet.compiler.analysis.attention import has_free_layout
from jitnet.compiler.analysis.contraction import split_factors
from jitnet.compiler.analysis.loops import inner_loops, row_axes, trip_count
from jitnet.compiler.ir.expr import Reduce, Source, loads
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.passes.layout.strides import Layouts
from jitnet.compiler.symbolic import index

_FEW_CHANNELS = 8  # in a group, which then fill too few lanes


def place_channels(kernels: Sequence[Kernel], layouts: Layouts) -> None:
    """Fixes the strides of such results among those of `kernels`."""
    channels = dict(pair for kernel in kernels for pair in _convolution_results(kernel))
    for kernel in kernels if channels else ():
        layouts.set_row_major([*_read_along_pixels(kernel, channels, layouts)])
    writers = Counter(store.target for kernel in kernels for store in kernel.stores)
    for node, axis in channels.items():
        if writers[node] > 1 and isinstance(node, Compute):
            order = sorted(range(len(node.shape)), key=lambda n: n == axis)
            layouts.strides.setdefault(node, index.strides(node.shape, order))


def _convolution_results(kernel: Kernel) -> Iterator[tuple[Source, int]]:
    """Each result of a convolution, with the axis of its channels."""
    match inner_loops(kernel):
        case [Reduce("add", over, term)] if len(over) > 1:
            operands = split_factors(term, frozenset(kernel.axes))
        case _:
            return
    for store in (x for x in kernel.stores if operands and has_free_layout(x.target)):
        assert operands is not None
        for one, other in operands, operands[::-1]:
            own = [n for n, i in enumerate(store.index) if i.free & one.free - other.free]
            if len(own) == 1 and own[0] < len(store.index) - 1:
                yield store.target, own[0]


def _read_along_pixels(
    kernel: Kernel, channels: dict[Source, int], layouts: Layouts
) -> Iterator[Node]:
    reductions = [x for x in inner_loops(kernel) if isinstance(x, Reduce)]
    read = [load for load in loads(*reductions) if load.source in channels]
    if kernel.sequential or not read:
        return
    summed, rows = {var for x in reductions for var in x.over}, {*row_axes(kernel)}
    fixed = (x.index[-1] for x in kernel.stores if x.index and x.target in layouts.strides)
    writes_rows = any(i.free and i.free.isdisjoint(rows) for i in fixed)
    for load in read:
        channel, last = load.index[channels[load.source]].free, load.index[-1].free
        group = trip_count(var for var in summed if var in channel)
        if (
            channel & rows
            and last
            and last <= summed
            and (writes_rows or 1 < group < _FEW_CHANNELS)
        ):
            yield source_of(load)
