"""Atomic file writes, by rename, and a check against overwriting an input file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from jitnet.errors import ArgumentError

Sources: TypeAlias = Mapping[Path, str]
"""Files that were read, each with a description, such as "the model's external data"."""


def check_spares(path: str | os.PathLike[str], sources: Sources) -> None:
    """Raise ArgumentError if `path` is one of `sources`, under any of its names."""
    for source, role in sources.items() if os.path.isfile(path) else ():
        if os.path.exists(source) and os.path.samefile(path, source):
            raise ArgumentError(f"cannot write to {os.fspath(path)!r}: it is {role}")


def is_blob(real: Path, folder: Path) -> bool:
    """Whether `real` is a blob of the Hugging Face repository whose snapshot holds `folder`."""
    return real.parent.name == "blobs" and folder.is_relative_to(real.parent.parent / "snapshots")


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that writing to `path` replaces.

    A symbolic link is followed, but not to a Hugging Face blob, which other revisions share.
    """
    real, folder = Path(os.path.realpath(path)), Path(os.path.realpath(Path(path).parent))
    return folder / Path(path).name if is_blob(real, folder) else real


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block ends without error.

    As with a plain write, an old file's permissions are kept.
    """
    target = destination(path)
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
