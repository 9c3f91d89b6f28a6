"""Object code on disk. Whatever is wrong with a file or the folder is simply a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_CHECKSUM = hashlib.sha256().digest_size
_MOST_BYTES = 1 << 30


def folder() -> Path:
    """Where kernels are kept."""
    if chosen := os.environ.get("JITNET_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jitnet")


def _checksum(digest: str, code: bytes) -> bytes:
    return hashlib.sha256(digest.encode() + code).digest()


def read(digest: str) -> bytes | None:
    """The code stored under `digest`, if it is there, whole, and this user's or root's."""
    try:
        with open(folder() / f"{digest}.kernel", "rb") as file:
            owner, content = os.fstat(file.fileno()).st_uid, file.read()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM], content[_CHECKSUM:]
    return code if owner in (0, os.getuid()) and checksum == _checksum(digest, code) else None


def write(digest: str, code: bytes) -> None:
    """Stores `code` by rename, so that no reader ever sees a part of it."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".partial", dir=folder())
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
    return [*folder().glob("*.kernel"), *folder().glob("tmp*.partial")]


def trim(most_bytes: int) -> None:
    """Removes the oldest kernels until at most `most_bytes` are left."""
    found = sorted(((path.stat(), path) for path in entries()), key=lambda e: -e[0].st_mtime)
    for status, path in found:
        most_bytes -= status.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)
