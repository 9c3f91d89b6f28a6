"""Lookups in constant tables: binary search for keys, and n-gram counting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitnet.lang as jl
from jitnet.kernels.creation import full
from jitnet.lang import Scalar, Value


def within(position: Scalar, length: int) -> Scalar:
    """Clamp an index known to be in range, so that the compiler can drop its bounds check."""
    return jl.clip(jl.cast(position, "int64"), 0, length - 1)


def entry(table: Value, position: Scalar, *others: Scalar) -> Scalar:
    """`table[position, ...]` with no bounds check, for a position known to be in range."""
    return table[within(position, table.shape[0]), *others]


def last_positions(keys: NDArray[Any]) -> dict[Any, int]:
    """Map each key to the index of its last occurrence. NaN, unequal to itself, becomes None."""
    return {key if key == key else None: position for position, key in enumerate(keys.tolist())}


@jl.define
def find(x: Value, keys: NDArray[Any]) -> Value:
    """Binary search: each element's last index in `keys`, or `len(keys)`. NaN matches NaN."""
    missing = len(keys)
    last = last_positions(keys)
    of_nan = last.pop(None, missing)
    ordered = sorted(last)
    table = jl.constant(ordered or [0], keys.dtype)
    positions = jl.constant([last[key] for key in ordered] or [missing], "int64")
    steps = len(ordered).bit_length()

    def process(x: Scalar) -> Scalar:
        def bisect(k: Scalar, low: Scalar) -> Scalar:
            middle = low + (1 << steps - 1 - k)
            return jl.where(entry(table, middle) <= x, middle, low)

        index = jl.fold(steps, 0, bisect)
        found = jl.where(entry(table, index) == x, entry(positions, index), missing)
        return jl.where(jl.isnan(x), of_nan, found)

    return jl.elementwise(process, x)


@jl.define
def count_ngrams(
    tokens: Value, columns: Mapping[tuple[int, ...], int], width: int, most_skipped: int = 0
) -> Value:
    """Count the n-grams in each row of `tokens`. `columns` maps an n-gram to its output column.

    An n-gram's tokens are evenly spaced, with up to `most_skipped` others between two (skip-grams).
    """
    token_ids = _numbered([token for gram in columns for token in gram])
    codes = find(tokens, np.array(list(token_ids), np.int64))
    counts = full((tokens.shape[0], width), 0.0)
    # A trie walk: each iteration extends the matched prefixes by one token.
    prefixes: dict[tuple[int, ...], int] = {(): 0}
    found = full((tokens.shape[0], most_skipped + 1, tokens.shape[1]), 0)
    for length in range(1, max(map(len, columns), default=0) + 1):
        longer = _numbered([gram[:length] for gram in columns if len(gram) >= length])
        keys = [prefixes[gram[:-1]] * (len(token_ids) + 1) + token_ids[gram[-1]] for gram in longer]
        found = find(_extended(found, codes, length, len(token_ids)), np.array(keys, np.int64))
        targets = [*(columns.get(gram, -1) for gram in longer), -1]
        counts = _counted(counts, found, jl.constant(targets), 1 if length == 1 else found.shape[1])
        prefixes = longer
    return counts


def _numbered(items: Sequence[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _extended(found: Value, codes: Value, length: int, unknown: int) -> Value:
    """Encode each (matched prefix, next token) pair as one integer key."""

    def process(row: Scalar, skipped: Scalar, start: Scalar) -> Scalar:
        following = jl.load(codes, (row, start + (length - 1) * (skipped + 1)), other=unknown)
        return found[row, skipped, start] * (unknown + 1) + following

    return jl.compute(found.shape, process)


def _counted(counts: Value, found: Value, targets: Value, spacings: int) -> Value:
    def step(row: Scalar, skipped: Scalar, start: Scalar) -> tuple[Any, ...]:
        column = entry(targets, found[row, skipped, start])
        return (row, column), 1, column >= 0

    return jl.scatter(counts, (found.shape[0], spacings, found.shape[2]), step)
