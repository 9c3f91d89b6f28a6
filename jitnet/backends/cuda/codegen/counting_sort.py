"""The schedule for short rows of small keys: each block runs a stable counting sort.

Each warp ranks a contiguous part of the row, 32 keys at a time, with counters of its own in shared
memory. A prefix sum over all counters, by key and then by warp, turns ranks into places.
"""

from __future__ import annotations

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.targets import WARP
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import Const
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import intervals
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.target import MAX_DIGIT_BITS

_THREADS, _WARPS = 256, 256 // WARP
_MAX_LENGTH = 4096

# Shared memory holds the row's entries, the warps' counters, and a total for each thread. An entry
# is a key, and later also its rank within the warp, in the high bits.
_RANKING = """\
for slot in range(thread, WARPS << BITS, THREADS):
    store_shared(LENGTH + slot, 0)
barrier()
for step in range(STEPS):
    key = load_shared(first + step * 32)
    same, counter = peers(key, BITS), LENGTH + (warp << BITS) + key
    before, ahead = load_shared(counter), popcount(same & (1 << lane) - 1)
    warp_barrier()
    if ahead == 0:
        store_shared(counter, before + popcount(same))
    store_shared(first + step * 32, key + (before + ahead << BITS))
    warp_barrier()
barrier()
own, total, totals = minimum(thread * KEYS, 1 << BITS), 0, LENGTH + (WARPS << BITS)
for key in range(own, minimum(own + KEYS, 1 << BITS)):
    for other in range(WARPS):
        total += load_shared(LENGTH + (other << BITS) + key)
start = -total
for level in range(LEVELS):
    store_shared(totals + thread, total)
    barrier()
    if thread >= 1 << level:
        total += load_shared(totals + thread - (1 << level))
    barrier()
start += total
for key in range(own, minimum(own + KEYS, 1 << BITS)):
    for other in range(WARPS):
        count = load_shared(LENGTH + (other << BITS) + key)
        store_shared(LENGTH + (other << BITS) + key, start)
        start += count
barrier()"""
_PLACING = """\
entry = load_shared({0})
place = (entry >> BITS) + load_shared(LENGTH + (warp << BITS) + (entry & (1 << BITS) - 1))"""


def schedule(kernel: Kernel) -> CudaEmitter | None:
    """Emits a kernel that sorts, unless its rows or its keys are too long."""
    [along], [result], rows = kernel.sequential, kernel.stores, loops.row_axes(kernel)
    length = along.extent.value if isinstance(along.extent, Const) else 0
    low, high = intervals.interval(result.value)
    if (
        length not in range(_THREADS, _MAX_LENGTH + 1, _THREADS)
        or low < 0
        or high >= 2**MAX_DIGIT_BITS
    ):
        return None
    bits, steps = int(high).bit_length(), length // _THREADS
    emitter = CudaEmitter(kernel, _THREADS, coalescing.vectors(rows))
    emitter.settings |= {"WARPS": _WARPS, "LEVELS": _THREADS.bit_length() - 1, "LENGTH": length}
    emitter.settings |= {"STEPS": steps, "BITS": bits, "KEYS": -(-(2**bits) // _THREADS)}
    emitter.shared_bytes = 4 * (length + (_WARPS << bits) + _THREADS)
    function, row = emitter.function, emitter.position("i", rows, emitter.block)
    function.line("warp, lane = thread >> 5, thread & 31")
    function.line("first = warp * STEPS * 32 + lane")
    with function.block("for step in range(STEPS)"):
        slot = emitter.bound(name := function.assign("k", "first + step * 32"), along.extent)
        emitter.expect(key := substitute([result.value], row | {along: slot}))
        function.line(f"store_shared({name}, {emitter.value(*key)})")
    function.lines(_RANKING)
    with function.block("for step in range(STEPS)"):
        slot = emitter.bound(name := function.assign("k", "first + step * 32"), along.extent)
        function.lines(_PLACING.format(name))
        place = emitter.bound("place", along.extent)
        emitter.store_all([Store(result.target, result.index, slot)], row | {along: place})
    return emitter
