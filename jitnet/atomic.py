"""Writing a file by rename, so that a failure leaves the old one whole."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jitnet.errors import ArgumentError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty file to write, which takes the place of `path` if the block ends without error.

    As with a plain write, a symbolic link is followed and an old file's permissions are kept.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ArgumentError(f"cannot write to {os.fspath(path)!r}, which is not a regular file")
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        permissions = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())  # or a crash could keep the new name and lose the contents
        partial.chmod(permissions)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
