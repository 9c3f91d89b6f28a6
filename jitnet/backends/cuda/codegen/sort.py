"""The schedule that sorts: a block for each line, and a stable merge sort in scratch memory."""

from __future__ import annotations

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import ThreadWriter
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import TRUE, Load, Var, serials
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul, sub

# Each item is a key and its position, side by side. Runs of doubling length merge from one half
# of the scratch into the other: each item finds its own place, by a search of the other run.
_MERGE = """\
run = 1
while run < {length}:
    barrier()
    for place in range(thread, {length}, THREADS):
        key, later = load(items, place * 2), (place & run) != 0
        other = minimum((place & -run) ^ run, {length})
        low, high = other, minimum(other + run, {length})
        while low < high:
            middle = (low + high) >> 1
            probe = load(items, middle * 2)
            ahead = (probe < key) | (later & (probe == key))
            low, high = where(ahead, middle + 1, low), where(ahead, high, middle)
        rank = (place & ~run) + low - other
        store_aligned(merged, rank * 2, load_aligned(items, place * 2, 2), 2)
    items, merged, run = merged, items, run * 2
barrier()"""


def schedule(kernel: Kernel) -> ThreadWriter:
    """The writer that holds the source."""
    [along], [result], lines = kernel.sequential, kernel.stores, loops.row_axes(kernel)
    threads = next((n for n in (32, 128, 512) if loops.trip_count([along]) < 2 * n), 1024)
    writer = ThreadWriter(kernel, threads, coalescing.vectors(lines))
    function, items, half = writer.function, Buffer(-1, INT64), mul(along.extent, 2)
    scratch = function.temporary("scratch", INT64, mul(writer.blocks, half, 2))
    function.line(f"items = at({scratch}, {writer.value(mul(writer.block, half, 2))})")
    function.line(f"merged = at(items, {writer.value(half)})")
    writer.pointers[items] = "items"
    line = writer.position("i", lines, writer.block)

    def for_each_item(*stores: Store) -> None:
        step = Var(next(serials), index.ceildiv(sub(along.extent, writer.thread), threads))
        with writer.loop(step, function.fresh("step")):
            place = writer.position("k", [along], add(mul(step, threads), writer.thread))
            writer.store_all(stores, line | place)

    key, position = (mul(along, 2),), (add(mul(along, 2), 1),)
    for_each_item(Store(items, key, result.value), Store(items, position, along))
    function.lines(_MERGE.format(length=writer.value(along.extent)))
    for_each_item(Store(result.target, result.index, Load(items, position, TRUE)))
    return writer
