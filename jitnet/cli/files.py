"""Checked, atomic writing of the output files that options name."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jitnet.errors import ArgumentError
from jitnet.utils.atomic import Sources, check_spares, replacing


def check_writable(path: Path | None) -> None:
    """Raise if `path` cannot be written, before any work is done."""
    if path is None:
        return
    if os.path.isdir(path):
        raise ArgumentError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def check_not_in_use(path: Path, sources: Sources, inputs: Path | None) -> None:
    """Raise if `path` is a file that the command reads or prints to."""
    streams = {Path("/dev/stdout"): "standard output", Path("/dev/stderr"): "standard error"}
    check_spares(path, {**streams, **sources, **({inputs: "the file of inputs"} if inputs else {})})


@contextlib.contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """Open a file that atomically replaces `path` when the block ends."""
    try:
        is_special = path.exists() and not path.is_file()  # a device or a pipe must not be replaced
        opened = contextlib.nullcontext(path) if is_special else replacing(path)
        with opened as target, target.open("wb") as file:
            yield file
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None
