"""Private copies of weights, so that nothing depends on a model's files once it is loaded.

An mmap of the user's own file would show later writes, and raise SIGBUS after a truncation. The
copies are mapped from an unlinked temporary file, so the OS can evict a weight once it is
prepacked.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from jitnet.compiler.constants import ALIGNMENT, aligned_empty
from jitnet.compiler.ir.dtypes import Array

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
    if any(part.length for part in ranges):
        try:
            return _in_temporary_file(ranges)
        except OSError:  # there is no room for it
            pass
    return list(map(_in_memory, ranges))


def _in_temporary_file(ranges: Sequence[ByteRange]) -> list[Array]:
    slices = []
    with tempfile.TemporaryFile(prefix="jitnet-weights-") as private:
        for part in ranges:
            private.write(bytes(-private.tell() % ALIGNMENT))
            slices.append(slice(private.tell(), private.tell() + part.length))
            private.writelines(_chunks(part))
        private.flush()
        mapped = np.asarray(np.memmap(private, _BYTE, "r"))
    return [mapped[span] for span in slices]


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
