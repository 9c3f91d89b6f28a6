"""LSD radix sort: sorts a long row by one digit at a time, with all of a GPU's blocks.

For each digit, every tile of the row is sorted by itself. A prefix sum over the tiles' histograms
then says where each tile's run of a digit goes. An entry is a key and its position, in one int64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.loops import row_axes, trip_count
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import Const, Expr, const
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Launch, Step, Steps, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches, over
from jitnet.compiler.passes.parallel.primitives import ROW_BITS, count_below, prefix_sums
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute_where
from jitnet.compiler.target import MAX_DIGIT_BITS

_KEY_BITS = 64 - ROW_BITS
_SMALLEST_TILE = 256
_FEW_ROWS = 64  # with more, one block for each row fills the GPU
_TOO_LONG = "a GPU sorts or scatters fewer than 2**32 elements at once"


def split_sorts(steps: Steps) -> Steps:
    """Sorts by radix where a few long rows have keys of up to 32 bits."""
    return expand_launches(_split, steps)


def _split(launch: Launch) -> list[Step] | None:
    if not (kernel := launch.kernel).sorts:
        return None
    [along], [store], rows = kernel.sequential, kernel.stores, row_axes(kernel)
    low, high = intervals.interval(store.value)
    is_long = isinstance(along.extent, Const) and along.extent.value > 2 * OPTIONS.sort_tile
    if not (is_long and trip_count(rows) <= _FEW_ROWS and high - low < 2**_KEY_BITS):
        return None
    launches = LaunchBuilder(launch.origins, "it is a step of a radix sort")
    order = radix_sort(launches, rows, along, sub(store.value, int(low)), const(int(high - low)))
    launches.add(over(kernel.axes, Store(store.target, store.index, order.position(along))))
    return launches.steps


class Sorted(NamedTuple):
    """Sorted rows. They are padded to whole tiles, with the greatest key."""

    entries: Node
    rows: Sequence[Expr]

    def entry(self, slot: Expr) -> Expr:
        return build.load(self.entries, (*self.rows, slot))

    def key(self, slot: Expr) -> Expr:
        return _field(self.entry(slot), ROW_BITS, _KEY_BITS)

    def position(self, slot: Expr) -> Expr:
        """Where the entry in `slot` came from."""
        return _field(self.entry(slot), 0, ROW_BITS)

    def first_slot(self, key: Expr) -> Expr:
        """The number of entries with a smaller key."""
        return count_below(self.entries.shape[-1], self.key, key)


def _field(entry: Expr, shift: int, bits: int) -> Expr:
    shifted = build.apply("shr", entry, const(shift)) if shift else entry
    return build.apply("and", shifted, const(2**bits - 1))


def radix_sort(
    launches: LaunchBuilder, rows: Sequence[Expr], along: Expr, key: Expr, greatest: Expr
) -> Sorted:
    """Adds the launches that stably sort `key`, between zero and `greatest`, along `along`."""
    length = build.extent(along)
    longest = min(intervals.interval(length)[1], OPTIONS.sort_tile)
    tile = max(-(-int(longest) // _SMALLEST_TILE), 1) * _SMALLEST_TILE
    slot = index.variable(mul(index.maximum(index.ceildiv(length, tile), const(1)), tile))
    is_real = build.inside([slot], [length])
    padded = build.apply("where", is_real, substitute_where(key, {along: slot}, is_real), greatest)
    entry = build.apply("or", build.apply("shl", padded, const(ROW_BITS)), slot)
    fits = index.at_least(const(2**ROW_BITS - 1), index.maximum(build.extent(slot), greatest))
    found = Sorted(launches.stored((*rows, slot), build.asserted(fits, entry, _TOO_LONG)), rows)
    bits = min(max(int(intervals.interval(greatest)[1]).bit_length(), 1), _KEY_BITS)
    width = -(-bits // -(-bits // MAX_DIGIT_BITS))
    for shift in range(ROW_BITS, ROW_BITS + bits, width):
        found = _by_digit(launches, found, tile, shift, min(width, 64 - shift))
    return found


def _by_digit(launches: LaunchBuilder, old: Sorted, size: int, shift: int, bits: int) -> Sorted:
    rows, tiles = old.rows, index.floordiv(old.entries.shape[-1], const(size))

    def digit_of(entry: Expr) -> Expr:
        return _field(entry, shift, bits)

    tile, slot = index.variable(tiles), index.variable(const(size))
    order = launches.argsorted((*rows, tile, slot), digit_of(old.entry(add(mul(tile, size), slot))))

    def entry(tile: Expr, slot: Expr) -> Expr:
        return old.entry(add(mul(tile, size), build.load(order, (*rows, tile, slot))))

    # A run has one digit in one tile. Runs are numbered in their final order, by digit and tile.
    run = index.variable(mul(tiles, 2**bits + 1))
    digit, own = index.floordiv(run, tiles), index.mod(run, tiles)
    before = count_below(const(size), lambda slot: digit_of(entry(own, slot)), digit)
    starts = launches.stored((*rows, run), before)

    def stop(run: Expr) -> Expr:
        return build.load(starts, (*rows, add(run, tiles)))

    run = index.variable(mul(tiles, 2**bits))
    ends = prefix_sums(launches, (*rows, run), sub(stop(run), build.load(starts, (*rows, run))))
    run = add(mul(digit_of(moved := entry(tile, slot)), tiles), tile)
    place = add(build.load(ends, (*rows, run)), sub(slot, stop(run)))
    new = Temporary(old.entries.shape, INT64)
    launches.add(over((*rows, tile, slot), Store(new, (*rows, place), moved)))
    return Sorted(new, rows)
