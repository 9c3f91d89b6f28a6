"""The on-disk cache of kernels and plans. Any problem with a file or the folder is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from jitnet.errors import ArgumentError

_CHECKSUM = hashlib.sha256().digest_size
_MOST_BYTES = 4 << 30
_ENTRY = re.compile(r"[0-9a-f]{32}\.(kernel|plan|weights|index|model|fingerprint|\w+\.partial)")
_UNITS = {"": 0, "K": 10, "M": 20, "G": 30, "T": 40}
_WARNED: set[Path] = set()


def folder() -> Path:
    """The cache's directory."""
    if chosen := os.environ.get("JITNET_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    if base := next(filter(os.path.isabs, bases), None):
        return Path(base, "jitnet")
    return Path(tempfile.gettempdir(), f"jitnet-{os.getuid()}")  # for a user with no home


def most_bytes() -> int:
    """The size that the cache is trimmed to."""
    if not (chosen := os.environ.get("JITNET_CACHE_SIZE")):
        return _MOST_BYTES
    if not (size := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", chosen.upper())):
        raise ArgumentError(f"JITNET_CACHE_SIZE must be a size such as 500M or 8G, not {chosen!r}")
    return int(float(size[1]) * (1 << _UNITS[size[2]]))


def _checksum(digest: str, code: bytes) -> bytes:
    return hashlib.sha256(digest.encode() + code).digest()


def read(digest: str, kind: str = "kernel") -> bytes | None:
    """What is stored under `digest`, if it is intact and no other user can have written it."""
    try:
        with opened(digest, kind) as file:
            content = file.read()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM], content[_CHECKSUM:]
    return code if checksum == _checksum(digest, code) else None


def opened(digest: str, kind: str) -> BinaryIO:
    """An entry's file, which then counts as recently used. Raises OSError unless it is trusted."""
    path = folder() / f"{digest}.{kind}"
    try:
        file = open(path, "rb", opener=_without_waiting)  # noqa: SIM115
    except PermissionError:
        _warn(path, "this user may not read them")
        raise
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode) or (reason := _distrust(status)):
        file.close()
        if stat.S_ISREG(status.st_mode):
            _warn(path, reason)
        raise PermissionError(path)
    with contextlib.suppress(OSError):
        os.utime(file.fileno())
    return file


def _warn(path: Path, reason: str) -> None:
    if path.parent not in _WARNED:
        _WARNED.add(path.parent)
        message = f"jitnet ignores cached files in {path.parent}, and compiles again: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a pipe in a kernel's place has no writer


def _distrust(status: os.stat_result) -> str:
    """Why someone besides this user and root can have written a file; "" if nobody can."""
    if status.st_uid not in (0, os.getuid()):
        return f"they belong to user {status.st_uid}, who is neither this user nor root"
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return "others may write to them, which `chmod -R go-w` ends" if is_shared else ""


def write(digest: str, code: bytes, kind: str = "kernel") -> bool:
    """Stores `code` behind its checksum, and returns whether that has worked."""
    return write_chunks(digest, kind, [_checksum(digest, code), code])


def write_chunks(digest: str, kind: str, chunks: Iterable[Any]) -> bool:
    """Stores an entry atomically, by renaming a temporary file."""
    if not (limit := most_bytes()):
        return False
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".partial", f"{digest}.", folder())
        try:
            with open(handle, "wb") as file:
                file.writelines(chunks)
                size = file.tell()
            os.replace(partial, folder() / f"{digest}.{kind}")
        finally:
            Path(partial).unlink(missing_ok=True)
        # Only large writes, and one small write in 256, pay for looking at the whole folder.
        if digest.startswith("00") or size > limit >> 10:
            trim(limit)
    except OSError:
        return False
    return True


def entries() -> list[Path]:
    """The cache's own files, and no others that the folder may hold."""
    return [path for path in folder().glob("*") if _ENTRY.fullmatch(path.name)]


def trim(most_bytes: int) -> None:
    """Removes the least recently used entries until at most `most_bytes` are left."""
    found = {}
    for path in entries():
        with contextlib.suppress(OSError):  # another process is writing or trimming too
            found[path] = path.lstat()
    for path in sorted(found, key=lambda path: -found[path].st_mtime):
        most_bytes -= found[path].st_size
        if most_bytes < 0:
            with contextlib.suppress(OSError):
                path.unlink()
