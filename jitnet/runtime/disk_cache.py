"""The on-disk cache of object code. Any problem with a file or the folder counts as a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

_CHECKSUM = hashlib.sha256().digest_size
_MOST_BYTES = 1 << 30
_ENTRY = re.compile(r"[0-9a-f]{32}\.(kernel|\w+\.partial)")


def folder() -> Path:
    """The cache's directory."""
    if chosen := os.environ.get("JITNET_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    bases = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    if base := next(filter(os.path.isabs, bases), None):
        return Path(base, "jitnet")
    return Path(tempfile.gettempdir(), f"jitnet-{os.getuid()}")  # for a user with no home


def _checksum(digest: str, code: bytes) -> bytes:
    return hashlib.sha256(digest.encode() + code).digest()


def read(digest: str) -> bytes | None:
    """The code stored under `digest`, if it is intact and no other user can have written it."""
    try:
        with open(folder() / f"{digest}.kernel", "rb", opener=_without_waiting) as file:
            content = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM], content[_CHECKSUM:]
    return code if checksum == _checksum(digest, code) else None


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a pipe in a kernel's place has no writer


def _is_trusted(status: os.stat_result) -> bool:
    """Whether it is a plain file that only this user and root can have written."""
    private = not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISREG(status.st_mode) and private and status.st_uid in (0, os.getuid())


def write(digest: str, code: bytes) -> None:
    """Stores `code` atomically, by renaming a temporary file."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".partial", f"{digest}.", folder())
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(digest, code) + code)
            os.replace(partial, folder() / f"{digest}.kernel")
        finally:
            Path(partial).unlink(missing_ok=True)
        if digest.startswith("00"):  # one write in 256 pays for looking at the whole folder
            trim(_MOST_BYTES)


def entries() -> list[Path]:
    """The cache's own files, and no others that the folder may hold."""
    return [path for path in folder().glob("*") if _ENTRY.fullmatch(path.name)]


def trim(most_bytes: int) -> None:
    """Removes the oldest kernels until at most `most_bytes` are left."""
    found = {}
    for path in entries():
        with contextlib.suppress(OSError):  # another process is writing or trimming too
            found[path] = path.lstat()
    for path in sorted(found, key=lambda path: -found[path].st_mtime):
        most_bytes -= found[path].st_size
        if most_bytes < 0:
            with contextlib.suppress(OSError):
                path.unlink()
