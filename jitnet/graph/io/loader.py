"""Reading an ONNX file and its external data, so that each weight is held once."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import MissingModelError, ModelError
from jitnet.graph.io import external_data, file_formats, snapshots
from jitnet.graph.io.snapshots import ByteRange, stamp

_LARGE = 1 << 16  # bytes; anything smaller is left to protobuf
_RAW_DATA_PATH = (7, 5, 9)  # field numbers: ModelProto.graph, GraphProto.initializer, raw_data
_MODEL_START = re.compile(rb"\x08[\x00-\x7f][^\x08]")  # the field ir_version, and then another


class Weights:
    """The bytes of the tensors that a parsed model does not hold itself."""

    def __init__(self, outline: bool = False) -> None:
        """For an `outline`, large tensors are not read, and come out as zeros."""
        self.data_files: list[Path] = []
        self._outline = outline
        self._marked: list[ByteRange] = []
        self._lifted: list[Array] = []
        self._external: dict[external_data.Reference, Array] = {}

    def mark(self, part: ByteRange) -> bytes:
        """Notes a part of the model's file, and returns the token that stands for it."""
        self._marked.append(part)
        return self._token(len(self._marked) - 1)

    def lift(self) -> None:
        """Copies the marked parts."""
        self._lifted, self._marked = self._copies(self._marked), []

    def lift_external(self, model: onnx.ModelProto, path: Path) -> None:
        """Copies the external data of the model at `path`. Raises EOFError if it changes."""
        names = {external_data.reference(x): x.name for x in external_data.external_tensors(model)}
        readers = {place.location: name for place, name in reversed(names.items())}
        paths = {at: external_data.locate(path, at, name) for at, name in readers.items()}
        before = {file: stamp(file.stat()) for file in paths.values()}
        parts = [external_data.byte_range(paths[x.location], x, name) for x, name in names.items()]
        self._external = dict(zip(names, self._copies(parts), strict=True))
        self.data_files = list(before)
        if before != {file: stamp(file.stat()) for file in before}:
            raise EOFError

    def _copies(self, parts: list[ByteRange]) -> list[Array]:
        if not self._outline:
            return snapshots.copies(parts)
        small = iter(snapshots.copies([part for part in parts if part.length < _LARGE]))
        return [next(small) if x.length < _LARGE else np.zeros(x.length, np.uint8) for x in parts]

    def _token(self, number: int) -> bytes:
        return b"lifted %x:%d" % (id(self), number)

    def raw(self, tensor: onnx.TensorProto) -> Array | None:
        """The bytes of `tensor`, unless it keeps its numbers in a typed field."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if (place := external_data.reference(tensor)) not in self._external:
                raise ModelError(
                    f"{tensor.name!r} is in the external file {place.location!r}: "
                    "load the model by path"
                )
            return self._external[place]
        if not tensor.HasField("raw_data"):
            return None
        data, prefix = tensor.raw_data, self._token(0)[:-1]
        if self._lifted and data.startswith(prefix):
            return self._lifted[int(data.removeprefix(prefix))]
        return np.frombuffer(data, np.uint8)


def parse(content: bytes, what: str) -> onnx.ModelProto:
    """The model that `content` encodes."""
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
    otherwise = "truncated, or in another format" if content else "empty"
    if file_formats.looks_like_json(head):
        otherwise = "JSON; a layer list is loaded by its path, which must end in .json"
    return ModelError(
        f"{what} is not an ONNX model: it is {file_formats.identify(head) or otherwise}"
    )


def read_file(path: Path, outline: bool = False) -> tuple[onnx.ModelProto, Weights]:
    """The model at `path`. Its large weights bypass protobuf, which would copy them twice."""
    weights = Weights(outline)
    try:
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            model = _skeleton(file, before.st_size, str(path), weights)
            weights.lift()
            weights.lift_external(model, path)
            # Data files are opened by name, so they belong to the model that has the name now.
            after = path.stat() if weights.data_files else os.fstat(file.fileno())
            if before.st_size and stamp(after) != stamp(before):  # a pipe has no size
                raise EOFError
    except EOFError:
        raise ModelError(f"the files of the model {path} changed while they were read") from None
    except OSError as error:
        missing = MissingModelError if isinstance(error, FileNotFoundError) else ModelError
        raise missing(f"cannot read the model {path}: {error.strerror}") from None
    return model, weights


def read_buffer(content: bytes) -> tuple[onnx.ModelProto, Weights]:
    """What `read_file` gives for a file of `content`."""
    weights = Weights()
    model = _skeleton(io.BytesIO(content), len(content), "the buffer", weights)
    weights.lift()
    return model, weights


def data_files(path: Path) -> set[Path]:
    """The real paths that the model at `path` may read its data from; none if it is no model."""
    if not path.is_file():
        return set()
    with path.open("rb") as file:
        if not _MODEL_START.match(file.peek(3)):
            return set()
        try:
            model = _skeleton(file, os.fstat(file.fileno()).st_size, str(path), Weights())
        except ModelError:
            return set()
    locations = {external_data.reference(x).location for x in external_data.external_tensors(model)}
    return {
        Path(os.path.realpath(x)) for at in locations for x in external_data.candidates(path, at)
    }


def _skeleton(file: BinaryIO, size: int, what: str, weights: Weights) -> onnx.ModelProto:
    """The model in `file`, with its large weights only marked in `weights`."""
    if size < _LARGE:
        return parse(file.read(), what)
    try:
        content = b"".join(_without_weights(file, size, 0, weights))
    except (IndexError, ValueError):
        file.seek(0)
        raise _not_a_model(file.read(file_formats.HEAD), what) from None
    return parse(content, what)


def _without_weights(file: BinaryIO, size: int, level: int, weights: Weights) -> Iterator[bytes]:
    """The fields of the next protobuf message, with each large `raw_data` replaced by a token."""
    while size:
        tag, header = _varint(file)
        number, kind = divmod(tag, 8)
        if not number or kind not in (0, 1, 2, 5):
            raise ValueError(tag)
        value, spelled = _varint(file) if kind in (0, 2) else (0, b"")
        length = {0: 0, 1: 8, 2: value, 5: 4}[kind]
        if (size := size - len(header) - len(spelled) - length) < 0:
            raise IndexError(size)
        if length < _LARGE or number != _RAW_DATA_PATH[level]:
            yield header + spelled
            yield file.read(length)
            continue
        if level + 1 == len(_RAW_DATA_PATH):
            inner = weights.mark(ByteRange(file, file.tell(), length))
            file.seek(length, os.SEEK_CUR)
        else:
            inner = b"".join(_without_weights(file, length, level + 1, weights))
        yield header + _encoded(len(inner)) + inner


def _varint(file: BinaryIO) -> tuple[int, bytes]:
    """The next number, and its bytes."""
    value, spelled = 0, b""
    for count in range(10):
        spelled += file.read(1)
        value |= (spelled[count] & 0x7F) << 7 * count
        if spelled[count] < 0x80:
            return value, spelled
    raise ValueError(spelled)


def _encoded(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
