"""The schedule for an associative scan along memory: a group of threads takes a row together.

In each step every thread loads a vector of terms, and a prefix sum across the group gives the state
before each of them. That reassociates the scan.
"""

from __future__ import annotations

from jitnet.backends.codegen.accesses import combine_text
from jitnet.backends.cuda.codegen import coalescing, scan
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.targets import VECTOR, WARP, Target
from jitnet.compiler.analysis.loops import row_axes, stride_hint, trip_count
from jitnet.compiler.analysis.recurrence import Monoid, monoids_of
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_BLOCK, _LARGEST_GROUP = 128, 512
_ENOUGH = 1024  # threads per SM that hide the latency of memory
_MAX_LANES = 8


def schedule(kernel: Kernel, target: Target) -> CudaEmitter | None:
    """Emits the kernel, or returns None if a thread for each row suits it better."""
    if not (scan.can_emit(kernel) and (monoids := monoids_of(kernel))):
        return None
    [along], found = kernel.sequential, coalescing.accesses(kernel)
    if all(store.is_private for store in kernel.stores):  # only its bounds checks are left
        return None
    steps = (polynomials.stride(store.index[0], along) for store in kernel.stores)
    if not all(step and step.is_size for step in steps):
        return None
    length, rows = trip_count([along]), trip_count(row_axes(kernel))
    streamed = [x for x in found if stride_hint(x.index[0], along) == 1]
    has_few_rows = length >= OPTIONS.min_chunked_scan and rows < target.sm_count * _ENOUGH // 8
    if length < OPTIONS.min_row_scan or not (has_few_rows or 2 * len(streamed) > len(found)):
        return None
    lanes = min(VECTOR // min(x.dtype.itemsize for x in found), _MAX_LANES)
    wanted = min(target.sm_count * _ENOUGH // rows, length // lanes, _LARGEST_GROUP)
    return _emit(kernel, monoids, max(floor_power_of_two(wanted), WARP), lanes)


def _emit(kernel: Kernel, monoids: list[Monoid], size: int, lanes: int) -> CudaEmitter:
    [along], rows, threads = kernel.sequential, row_axes(kernel), max(size, _BLOCK)
    count, vectors = coalescing.vectors(rows), coalescing.vectors([along], lanes)
    emitter = CudaEmitter(kernel, threads, index.ceildiv(count, threads // size))
    emitter.shared_bytes, function = threads * 8 * (size > WARP), emitter.function
    slot, rank = index.unravel(emitter.thread, [const(threads // size), const(size)])
    # Spare threads must reach the barriers too, so they repeat the last row or the last vector.
    number = add(mul(emitter.block, threads // size), slot)
    row = emitter.position("i", rows, index.minimum(number, sub(count, 1)))
    first = substitute((x.state.initial for x in monoids), row | {along: const(0)})
    carries = [function.assign("carry", emitter.value(x)) for x in first]
    with emitter.steps(index.ceildiv(vectors, size)) as step:
        own = add(mul(step, size), rank)
        values = row | emitter.position("k", [along], index.minimum(own, sub(vectors, 1)), lanes)
        done = dict[Expr, Expr](values)
        emitter.expect(terms := substitute((x.term for x in monoids), values))
        for (state, op, _), term, carry in zip(monoids, terms, carries, strict=True):
            tile = function.assign("terms", f"tile({emitter.value(term)}, 1, {lanes})")
            text = f"prefix_{op}({tile}, {carry}, {size})"
            done[state.before] = emitter.tile("before", text, term.dtype, values[along])
            total = f"group_{op}({op}_lanes({tile}), {size}, 1)"
            function.line(f"{carry} = {combine_text(op, carry, total, term.dtype)}")
        stores = kernel.with_roots(rewrite(kernel.roots, done=done)).stores
        is_own = index.at_least(sub(vectors, 1), own), index.at_least(sub(count, 1), number)
        with emitter.only_if(build.all_of(is_own)):
            emitter.store_all([store for store in stores if not store.is_private], {})
    return emitter
