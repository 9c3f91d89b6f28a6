"""Writing the files that options name."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jitnet.errors import ArgumentError
from jitnet.utils.atomic import Sources, check_spares, replacing


def check_writable(path: Path | None) -> None:
    """Refuses a place that cannot take a file, before the work that would fill it is done."""
    if path is None:
        return
    if os.path.isdir(path):
        raise ArgumentError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def check_not_in_use(path: Path, sources: Sources, inputs: Path | None) -> None:
    """Refuses to replace a file that the command reads, or that it prints to."""
    streams = {Path("/dev/stdout"): "standard output", Path("/dev/stderr"): "standard error"}
    check_spares(path, {**streams, **sources, **({inputs: "the file of inputs"} if inputs else {})})


@contextlib.contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    try:
        is_special = path.exists() and not path.is_file()  # a device or a pipe must stay what it is
        place = contextlib.nullcontext(path) if is_special else replacing(path)
        with place as target, target.open("wb") as file:
            yield file
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None
