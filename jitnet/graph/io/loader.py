"""Reading an ONNX file and its external data without copying the weights through protobuf.

A scan of the wire format replaces each large `raw_data` by a short token before the model is
parsed. The bytes are copied once, by `snapshots`, and `Weights` finds them again by their token.
"""

from __future__ import annotations

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import EmptyModelError, MissingModelError, ModelError, UnreadableModelError
from jitnet.graph.io import external_data, file_formats, locations, snapshots
from jitnet.graph.io.model_files import ModelFiles
from jitnet.graph.io.snapshots import ByteRange, stamp

_LARGE = 1 << 16  # bytes; anything smaller is left to protobuf
_SLACK = 1 << 24  # bytes of a data file that may be padding
_RAW_DATA_PATH = (7, 5, 9)  # field numbers: ModelProto.graph, GraphProto.initializer, raw_data
_MODEL_START = re.compile(rb"\x08[\x00-\x7f][^\x08]")  # the field ir_version, and then another
_OPEN_ERRORS: dict[type[OSError], type[ModelError]] = {
    FileNotFoundError: MissingModelError,
    IsADirectoryError: UnreadableModelError,
}

Edit: TypeAlias = Callable[[onnx.ModelProto, "Weights"], None]
"""Changes a model once it is parsed, and before its external data is read."""


class Weights:
    """The bytes of the tensors that are kept outside a parsed model."""

    def __init__(self, outline: bool = False) -> None:
        """With `outline`, large tensors are not read, and come out as zeros."""
        self.data_files: list[Path] = []
        self._outline = outline
        self._marked: list[ByteRange] = []
        self._inline: list[Array] = []
        self._external: dict[external_data.Reference, Array] = {}

    def mark(self, part: ByteRange) -> bytes:
        """Records a byte range of the model's file, and returns its placeholder token."""
        self._marked.append(part)
        return self._token(len(self._marked) - 1)

    def read_marked(self) -> None:
        self._inline, self._marked = self._copies(self._marked), []

    def store(self, tensor: onnx.TensorProto, data: Array) -> None:
        """Makes a copy of the bytes of `data` the contents of `tensor`."""
        content = external_data.bytes_of(data)
        external_data.clear(tensor)
        if len(content) < _LARGE:
            tensor.raw_data = bytes(content)
        else:
            tensor.raw_data = self._token(len(self._inline))
            self._inline += snapshots.copies([ByteRange(io.BytesIO(content), 0, len(content))])

    def read_external(self, model: onnx.ModelProto, path: Path) -> None:
        """Copies the external data of the model at `path`. Raises EOFError if a file changes."""
        names = {external_data.reference(x): x.name for x in external_data.external_tensors(model)}
        readers = {reference.location: name for reference, name in reversed(names.items())}
        paths = {at: locations.locate(path, at, name) for at, name in readers.items()}
        before = {file: stamp(file.stat()) for file in paths.values()}
        parts = [external_data.byte_range(paths[x.location], x, name) for x, name in names.items()]
        self._external = dict(zip(names, self._copies(parts), strict=True))
        self.data_files = list(before)
        if before != {file: stamp(file.stat()) for file in before}:
            raise EOFError

    def read_copied(self, model: onnx.ModelProto, files: ModelFiles) -> None:
        """Takes the external data from `files`. A file that is mostly unused is not copied."""
        names = {external_data.reference(x): x.name for x in external_data.external_tensors(model)}
        needed = Counter[str]()
        for reference in names:
            needed[reference.location] += reference.needed
        copies = {at: files.copy_data(at, 2 * size + _SLACK) for at, size in needed.items()}
        paths = {at: copy.path for at, copy in copies.items() if copy.path}
        opened = {at: copy.open() for at, copy in copies.items()}
        parts = [
            external_data.byte_range(paths[x.location], x, name, opened[x.location])
            for x, name in names.items()
        ]
        self._external = dict(zip(names, self._copies(parts), strict=True))
        self.data_files = list(paths.values())

    def _copies(self, parts: list[ByteRange]) -> list[Array]:
        if not self._outline:
            return snapshots.copies(parts)
        small = iter(snapshots.copies([part for part in parts if part.length < _LARGE]))
        return [next(small) if x.length < _LARGE else np.zeros(x.length, np.uint8) for x in parts]

    def _token(self, number: int) -> bytes:
        return b"marked %x:%d" % (id(self), number)

    def raw(self, tensor: onnx.TensorProto) -> Array | None:
        """The bytes of `tensor`, unless it keeps its numbers in a typed field."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if (reference := external_data.reference(tensor)) not in self._external:
                raise ModelError(
                    f"{tensor.name!r} is in the external file {reference.location!r}: "
                    "load the model by path"
                )
            return self._external[reference]
        if not tensor.HasField("raw_data"):
            return None
        data, prefix = tensor.raw_data, self._token(0)[:-1]
        if self._inline and data.startswith(prefix):
            return self._inline[int(data.removeprefix(prefix))]
        return np.frombuffer(data, np.uint8)


def parse(content: bytes, what: str) -> onnx.ModelProto:
    """Parses a ModelProto. `what` names its source in an error."""
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
        # The opsets come behind the graph, so a file may be cut between the two.
        if model.HasField("graph") and (model.opset_import or model.ir_version < 3):
            return model
    except DecodeError:
        pass
    raise _not_a_model(content, what)


def _not_a_model(content: bytes, what: str) -> ModelError:
    head = content[: file_formats.HEAD]
    kind = "truncated, or in another format" if content else "empty"
    if file_formats.looks_like_json(head):
        kind = "JSON; a layer list is loaded by its path, which must end in .json"
    error = UnreadableModelError if content else EmptyModelError
    return error(f"{what} is not an ONNX model: it is {file_formats.identify(head) or kind}")


def read_file(
    path: Path, outline: bool = False, edit: Edit | None = None
) -> tuple[onnx.ModelProto, Weights]:
    """Reads the model at `path`, and raises ModelError if its files change meanwhile."""
    weights = Weights(outline)
    try:
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            model = _parse_marking(file, before.st_size, str(path), weights)
            weights.read_marked()
            if edit:
                edit(model, weights)
            weights.read_external(model, path)
            # Data files are opened by name, so they belong to the model that has the name now.
            after = path.stat() if weights.data_files else os.fstat(file.fileno())
            if before.st_size and stamp(after) != stamp(before):  # a pipe has no size
                raise EOFError
    except EOFError:
        raise ModelError(f"the files of the model {path} changed while they were read") from None
    except OSError as error:
        kind = _OPEN_ERRORS.get(type(error), ModelError)
        raise kind(f"cannot read the model {path}: {error.strerror}") from None
    return model, weights


def read_copies(files: ModelFiles, edit: Edit | None) -> tuple[onnx.ModelProto, Weights]:
    """Reads a model from the private copies of its files."""
    weights, main = Weights(), files.main
    model = _parse_marking(main.open(), main.size, str(main.path or "the buffer"), weights)
    weights.read_marked()
    if edit:
        edit(model, weights)
    weights.read_copied(model, files)
    return model, weights


def read_buffer(content: bytes) -> tuple[onnx.ModelProto, Weights]:
    weights = Weights()
    model = _parse_marking(io.BytesIO(content), len(content), "the buffer", weights)
    weights.read_marked()
    return model, weights


def data_files(path: Path) -> set[Path]:
    """The real paths that the model at `path` may read external data from.

    There are none if the file is absent, unreadable, or not a model.
    """
    try:
        if not path.is_file():
            return set()
        with path.open("rb") as file:
            if not _MODEL_START.match(file.peek(3)):
                return set()
            model = _parse_marking(file, os.fstat(file.fileno()).st_size, str(path), Weights())
    except (FileNotFoundError, PermissionError, ModelError):
        return set()
    named = {external_data.reference(x).location for x in external_data.external_tensors(model)}
    paths = (x for location in named for x in locations.candidates(path, location))
    return {Path(os.path.realpath(x)) for x in paths}


def _parse_marking(file: BinaryIO, size: int, what: str, weights: Weights) -> onnx.ModelProto:
    """Parses the model in `file`, with its large weights only marked in `weights`."""
    if size < _LARGE:
        return parse(file.read(), what)
    try:
        content = b"".join(_without_weights(file, size, 0, weights))
    except (IndexError, ValueError):
        file.seek(0)
        raise _not_a_model(file.read(file_formats.HEAD), what) from None
    return parse(content, what)


def _without_weights(file: BinaryIO, size: int, level: int, weights: Weights) -> Iterator[bytes]:
    """Re-encodes the next protobuf message, with each large `raw_data` replaced by a token."""
    while size:
        tag, header = _read_varint(file)
        number, kind = divmod(tag, 8)
        if not number or kind not in (0, 1, 2, 5):
            raise ValueError(tag)
        value, encoded = _read_varint(file) if kind in (0, 2) else (0, b"")
        length = {0: 0, 1: 8, 2: value, 5: 4}[kind]
        if (size := size - len(header) - len(encoded) - length) < 0:
            raise IndexError(size)
        if length < _LARGE or number != _RAW_DATA_PATH[level]:
            yield header + encoded
            yield file.read(length)
            continue
        if level + 1 == len(_RAW_DATA_PATH):
            inner = weights.mark(ByteRange(file, file.tell(), length))
            file.seek(length, os.SEEK_CUR)
        else:
            inner = b"".join(_without_weights(file, length, level + 1, weights))
        yield header + _encode_varint(len(inner)) + inner


def _read_varint(file: BinaryIO) -> tuple[int, bytes]:
    """Reads a protobuf varint, and returns its value and its encoding."""
    value, encoded = 0, b""
    for count in range(10):
        encoded += file.read(1)
        value |= (encoded[count] & 0x7F) << 7 * count
        if encoded[count] < 0x80:
            return value, encoded
    raise ValueError(encoded)


def _encode_varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)
