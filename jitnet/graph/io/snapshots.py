"""Private copies of weights, so that nothing depends on a model's files once it is loaded.

An mmap of the user's own file would show later writes, and raise SIGBUS after a truncation. The
copies are mapped from an unlinked temporary file, so the OS can evict a weight once it is
prepacked.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from jitnet.compiler.ir.dtypes import Array
from jitnet.utils.memory import ALIGNMENT, aligned_empty

_BYTE = np.dtype(np.uint8)
_CHUNK = 1 << 18  # bytes copied at a time; they stay in the L2 cache


class ByteRange(NamedTuple):
    """A range of a file, which is open or is given by its path."""

    file: BinaryIO | Path
    start: int
    length: int


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """A fingerprint that changes when a file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def copies(ranges: Sequence[ByteRange]) -> list[Array]:
    """Copies each range to aligned memory. Raises EOFError if a file has been truncated."""
    is_empty = not any(part.length for part in ranges)
    return (not is_empty and mapped(map(_chunks, ranges))) or list(map(_in_memory, ranges))


def mapped(contents: Iterable[Iterable[bytes]]) -> list[Array] | None:
    """Maps each of `contents`, given in chunks, from one temporary file. None if it has no room."""
    slices = []
    try:
        with tempfile.TemporaryFile(prefix="jitnet-weights-") as private:
            for chunks in contents:
                private.write(bytes(-private.tell() % ALIGNMENT))
                start = private.tell()
                private.writelines(chunks)
                slices.append(slice(start, private.tell()))
            private.flush()
            whole = np.asarray(np.memmap(private, _BYTE, "r"))
    except OSError:
        return None
    return [whole[span] for span in slices]


def _in_memory(part: ByteRange) -> Array:
    data = aligned_empty((part.length,), _BYTE)
    for number, chunk in enumerate(_chunks(part)):
        data[number * _CHUNK : (number + 1) * _CHUNK] = np.frombuffer(chunk, _BYTE)
    return data


def _chunks(part: ByteRange) -> Iterator[bytes]:
    with part.file.open("rb") if isinstance(part.file, Path) else nullcontext(part.file) as file:
        file.seek(part.start)
        for done in range(0, part.length, _CHUNK):
            size = min(_CHUNK, part.length - done)
            if len(chunk := file.read(size)) < size:
                raise EOFError
            yield chunk
