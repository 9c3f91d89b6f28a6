"""Private copies of a model's files, with their digests.

A model that runs saved plans is parsed later, if ever. It is always parsed from the very bytes
that were hashed, so a plan cannot be filed under other contents than it was made from.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from jitnet.backends.cores import cores
from jitnet.errors import ModelError
from jitnet.graph.io.locations import locate
from jitnet.graph.io.snapshots import stamp
from jitnet.utils.atomic import Sources
from jitnet.utils.parallel import thread_map

MODEL_FILE, DATA_FILE = "the file that the model was loaded from", "the model's external data"

_SEGMENT = 1 << 21  # bytes that one thread hashes; a smaller file is kept in memory
_CHUNK = 1 << 18  # bytes copied at a time; they stay in the L2 cache


class NotCopied(Exception):
    """A file is too large, changing or unreadable, or there is no room. The loader tells which."""


class FileCopy:
    """The contents of a file or a buffer at one time."""

    def __init__(self, source: Path | bytes, most_bytes: int) -> None:
        self.path = source if isinstance(source, Path) else None
        self.stamp: tuple[int, ...] = ()
        self._content: bytes | BinaryIO
        try:
            if isinstance(source, Path):
                self._copy(source, most_bytes)
            else:
                self._hold(source)
        except (OSError, ValueError, RuntimeError):
            raise NotCopied from None

    def _hold(self, content: bytes) -> None:
        self._content, self.size, view = content, len(content), memoryview(content)
        self._hash(lambda start: hashlib.sha256(view[start : start + _SEGMENT]).digest())

    def _hash(self, segment: Callable[[int], bytes]) -> None:
        digests = thread_map(segment, range(0, self.size, _SEGMENT), self.size, cores())
        self.digest = hashlib.sha256(b"".join(digests)).digest()

    def _copy(self, path: Path, most_bytes: int) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= most_bytes:
            raise NotCopied
        with path.open("rb") as file:
            self.stamp, self.size = stamp(status), status.st_size
            if self.size <= _SEGMENT:
                self._hold(file.read())
            else:
                private = tempfile.TemporaryFile(prefix="jitnet-model-")  # noqa: SIM115
                weakref.finalize(self, private.close)
                self._content = private
                self._hash(lambda start: self._copy_segment(file, private, start))
            if stamp(os.fstat(file.fileno())) != self.stamp:
                raise NotCopied

    def _copy_segment(self, source: BinaryIO, target: BinaryIO, start: int) -> bytes:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(_CHUNK))
        for offset in range(start, min(start + _SEGMENT, self.size), _CHUNK):
            chunk = buffer[: self.size - offset]
            if os.preadv(source.fileno(), [chunk], offset) != len(chunk):
                raise NotCopied
            digest.update(chunk)
            if os.pwrite(target.fileno(), chunk, offset) != len(chunk):
                raise NotCopied
        return digest.digest()

    def open(self) -> BinaryIO:
        """A reader of the contents."""
        if isinstance(self._content, bytes):
            return io.BytesIO(self._content)
        return io.BufferedReader(_Reader(self._content, self.size))


class _Reader(io.RawIOBase):
    """Keeps its own position, since forked processes share that of a file."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._position = file, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._position += (count := os.preadv(self._file.fileno(), [buffer], self._position))
        return count


class ModelFiles:
    """A model's own file, and its external data files by their location."""

    def __init__(self, source: Path | bytes, most_bytes: int) -> None:
        self.main, self.data = FileCopy(source, most_bytes), dict[str, FileCopy]()
        self._room = most_bytes - self.main.size
        self._real = self.main.path and Path(os.path.realpath(self.main.path))

    def copy_data(self, location: str, most_bytes: int = sys.maxsize) -> FileCopy:
        """The data file `location`, which is copied the first time."""
        if location not in self.data:
            if self.main.path is None:
                raise NotCopied
            try:
                copy = FileCopy(locate(self.main.path, location, ""), min(most_bytes, self._room))
            except (ModelError, OSError):
                raise NotCopied from None
            self.data[location], self._room = copy, self._room - copy.size
        return self.data[location]

    def check_unchanged(self) -> None:
        """Data files are opened by name, so they belong to the model that has the name now."""
        for copy in (self.main, *self.data.values()) if self.data else ():
            with contextlib.suppress(OSError):
                if copy.path is None or stamp(copy.path.stat()) == copy.stamp:
                    continue
            raise ModelError(
                f"the files of the model {self.main.path} changed while they were read"
            )

    @property
    def sources(self) -> Sources:
        """The files that were copied."""
        roles = {copy.path: DATA_FILE for copy in self.data.values() if copy.path}
        return {self._real: MODEL_FILE, **roles} if self._real else {}
