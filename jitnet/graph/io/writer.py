"""Writing a model and its external data atomically, so that no model in the folder is corrupted.

No data file is overwritten. New data goes under an unused name, and one rename of the model's file
switches from the old weights to the new. The old data is then removed unless another model reads
it, which frees its name for the new.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import onnx

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ArgumentError
from jitnet.graph.io.external_data import bytes_of, reference, set_external
from jitnet.graph.io.loader import data_files
from jitnet.graph.io.model_files import MODEL_FILE
from jitnet.graph.io.proto import is_layer_list
from jitnet.graph.io.snapshots import stamp
from jitnet.utils.atomic import Sources, check_spares, destination, replacing

ExternalTensors: TypeAlias = Sequence[tuple[onnx.TensorProto, Array]]
"""Tensors of a model, each with the array to write to the external data file."""


def check_target(path: str | os.PathLike[str], sources: Sources) -> None:
    """Refuses a path that would not load as ONNX, or that is one of the model's other files."""
    if is_layer_list(Path(path)):
        raise ArgumentError(
            f"cannot write an ONNX file to {os.fspath(path)!r}: "
            "a path that ends in .json is a layer list; use .onnx"
        )
    check_spares(path, {file: role for file, role in sources.items() if role != MODEL_FILE})


def write_model(
    path: str | os.PathLike[str],
    model: onnx.ModelProto,
    sources: Sources,
    external: ExternalTensors = (),
    suffix: str = ".data",
    alignment: int = 1,
) -> None:
    """Writes `model` to `path`, and the tensors `external` to `path` + `suffix`.

    If another model uses that name, one with 16 random hexadecimal digits is used.
    """
    target, seen_from = destination(path), Path(path).parent.resolve()
    folders = {target.parent, seen_from, *(file.parent for file in sources)}
    usual = target.with_name(target.name + suffix)
    pattern = re.compile(re.escape(target.name) + r"\.[0-9a-f]{16}\.data")

    def is_free(file: Path) -> bool:
        """A model that is loaded through a link looks for its data beside the link first."""
        return not os.path.lexists(file) and not os.path.exists(seen_from / file.name)

    with _locked(target.parent):
        old = {x for x in data_files(target) if x.parent == target.parent and x.is_file()}
        old = {file for file in old if pattern.fullmatch(file.name) or (external and file == usual)}
        if not external:
            _write_graph(path, model)
            _remove_unused(old, folders)
            return
        temporary = target.with_name(f"{target.name}.{os.urandom(8).hex()}.data")
        data = usual if is_free(usual) else temporary
        with _undone_on_failure(data, target), replacing(path) as partial:
            _write_data(data, external, alignment)
            for file in old:
                shutil.copymode(file, data)
            partial.write_bytes(model.SerializeToString())
        _remove_unused(old, folders)
        if is_free(usual):
            with suppress(OSError):  # without hard links, the random name stays
                os.link(temporary, usual)
                with _undone_on_failure(usual, target):
                    for tensor, _ in external:
                        _, offset, length, _ = reference(tensor)
                        set_external(tensor, location=usual.name, offset=offset, length=length)
                    _write_graph(path, model)
                temporary.unlink()


@contextmanager
def _undone_on_failure(data: Path, model: Path) -> Iterator[None]:
    """Removes the new file `data` if the block fails before it has replaced `model`."""

    def state() -> tuple[int, ...] | None:
        return stamp(model.stat()) if model.exists() else None

    before = state()
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if state() == before:
                data.unlink()
        raise


def _write_graph(path: str | os.PathLike[str], model: onnx.ModelProto) -> None:
    with replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())


def _write_data(path: Path, external: ExternalTensors, alignment: int) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        for tensor, array in external:
            file.write(bytes(-file.tell() % alignment))
            set_external(tensor, location=path.name, offset=file.tell(), length=array.nbytes)
            file.write(bytes_of(array))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds an exclusive lock on `folder`, if its file system has locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(handle, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a forked child shares the lock
        yield


def _remove_unused(data: set[Path], folders: Iterable[Path]) -> None:
    """Removes the files among `data` that no model in `folders` refers to."""
    with suppress(OSError):  # what cannot be shown to be unused stays
        for folder in filter(Path.exists, folders if data else ()):
            for file in folder.iterdir():
                data = data - data_files(file)
        for file in data:
            file.unlink()
