"""Emits argsort along one axis: a stable bottom-up merge sort in scratch memory."""

from __future__ import annotations

from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import TRUE, Load
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.symbolic import polynomials

# `items` holds (key, index) pairs. Runs of doubling length merge between two scratch buffers.
_MERGE = """\
run = 1
while run < {length}:
    low = 0
    while low < {length}:
        left, right = low, minimum(low + run, {length})
        middle, high = right, minimum(right + run, {length})
        for index in range(low, high):
            later = load(items, minimum(right, high - 1) * 2) < load(items, left * 2)
            later = (right < high) & ((left >= middle) | later)
            store(merged, index * 2, load(items, where(later, right, left) * 2, 2), 2)
            left, right = left + i64(~later), right + i64(later)
        low = high
    items, merged, run = merged, items, run * 2"""


def emit(emitter: CpuEmitter, kernel: Kernel) -> None:
    """Emits the sort of the 1-D slice that the open loops select."""
    function, [along], [result] = emitter.function, kernel.sequential, kernel.stores
    length, items = polynomials.mul(along.extent, 2), Buffer(-1, INT64)
    buffers = (function.temporary("half", INT64, length) for _ in range(2))
    function.line(f"items, merged = {', '.join(buffers)}")
    emitter.pointers[items] = "items"
    key, position = polynomials.mul(along, 2), polynomials.add(polynomials.mul(along, 2), 1)
    with emitter.over(along, "k"):
        emitter.store(Store(items, (key,), result.value))
        emitter.store(Store(items, (position,), along))
    function.lines(_MERGE.format(length=emitter.value(along.extent)))
    with emitter.over(along, "k"):
        emitter.store(Store(result.target, result.index, Load(items, (position,), TRUE)))
