"""The sort schedule: one block per row runs a stable merge sort in scratch memory."""

from __future__ import annotations

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import TRUE, Load
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul, sub

# An entry is a (key, index) pair. Runs of doubling length merge from one half of the scratch into
# the other: each entry finds its rank by a binary search of the other run.
_MERGE = """\
run = 1
while run < {length}:
    barrier()
    for slot in range(thread, {length}, THREADS):
        key, later = load(entries, slot * 2), (slot & run) != 0
        other = minimum((slot & -run) ^ run, {length})
        low, high = other, minimum(other + run, {length})
        while low < high:
            middle = (low + high) >> 1
            probe = load(entries, middle * 2)
            ahead = (probe < key) | (later & (probe == key))
            low, high = where(ahead, middle + 1, low), where(ahead, high, middle)
        rank = (slot & ~run) + low - other
        store_aligned(merged, rank * 2, load_aligned(entries, slot * 2, 2), 2)
    entries, merged, run = merged, entries, run * 2
barrier()"""


def schedule(kernel: Kernel) -> CudaEmitter:
    """Emits a kernel that sorts."""
    [along], [result], rows = kernel.sequential, kernel.stores, loops.row_axes(kernel)
    threads = next((n for n in (32, 128, 512) if loops.trip_count([along]) < 2 * n), 1024)
    emitter = CudaEmitter(kernel, threads, coalescing.vectors(rows))
    function, entries, half = emitter.function, Buffer(-1, INT64), mul(along.extent, 2)
    scratch = function.temporary("scratch", INT64, mul(emitter.blocks, half, 2))
    function.line(f"entries = at({scratch}, {emitter.value(mul(emitter.block, half, 2))})")
    function.line(f"merged = at(entries, {emitter.value(half)})")
    emitter.pointers[entries] = "entries"
    row = emitter.position("i", rows, emitter.block)

    def for_each_entry(*stores: Store) -> None:
        with emitter.steps(index.ceildiv(sub(along.extent, emitter.thread), threads)) as step:
            slot = emitter.position("k", [along], add(mul(step, threads), emitter.thread))
            emitter.store_all(stores, row | slot)

    key, position = (mul(along, 2),), (add(mul(along, 2), 1),)
    for_each_entry(Store(entries, key, result.value), Store(entries, position, along))
    function.lines(_MERGE.format(length=emitter.value(along.extent)))
    for_each_entry(Store(result.target, result.index, Load(entries, position, TRUE)))
    return emitter
