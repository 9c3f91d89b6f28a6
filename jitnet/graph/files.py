"""Reading an ONNX file so that each weight is held once, and mapping its external data."""

from __future__ import annotations

import io
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from jitnet.compiler.constants import ALIGNMENT, aligned_empty
from jitnet.compiler.dtypes import Array
from jitnet.errors import MissingModelError, ModelError
from jitnet.graph import impostors

_BYTE = np.dtype(np.uint8)
_LARGE = 1 << 16  # bytes; anything smaller is left to protobuf
_CHUNK = 1 << 20  # bytes copied at a time
_RAW_DATA_PATH = (7, 5, 9)  # field numbers: ModelProto.graph, GraphProto.initializer, raw_data


class Weights:
    """The bytes of the tensors that a parsed model does not hold itself."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._mapped: dict[Path, Array] = {}
        self._stretches: list[tuple[int, int]] = []
        self._lifted: list[Array] = []

    def mark(self, start: int, length: int) -> bytes:
        """Notes a stretch of the model's file, and returns the token that stands for it."""
        self._stretches.append((start, length))
        return self._token(len(self._stretches) - 1)

    def lift(self, file: io.BufferedIOBase) -> None:
        """Takes the marked stretches out of `file`, which its owner may later overwrite."""
        try:
            self._lifted = _mapped_copies(file, self._stretches) if self._stretches else []
        except OSError:  # there is no room for a temporary file
            self._lifted = [_read(file, *stretch) for stretch in self._stretches]

    def _token(self, number: int) -> bytes:
        return b"lifted %x:%d" % (id(self), number)

    def raw(self, tensor: onnx.TensorProto) -> Array | None:
        """The bytes of `tensor`, unless it keeps its numbers in a typed field."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return self._external(tensor)
        if not tensor.HasField("raw_data"):
            return None
        data, prefix = tensor.raw_data, self._token(0)[:-1]
        if self._lifted and data.startswith(prefix):
            return self._lifted[int(data.removeprefix(prefix))]
        return np.frombuffer(data, _BYTE)

    def _external(self, tensor: onnx.TensorProto) -> Array:
        place = {entry.key: str(entry.value) for entry in tensor.external_data}
        path = self._locate(tensor.name, place.get("location", ""))
        try:
            if path not in self._mapped:
                empty = path.stat().st_size == 0
                self._mapped[path] = np.empty(0, _BYTE) if empty else np.memmap(path, _BYTE, "r")
            whole, start = np.asarray(self._mapped[path]), int(place.get("offset") or 0)
            stop = start + int(place["length"]) if place.get("length") else len(whole)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read the external data of {tensor.name!r}: {error}") from None
        if pointer := impostors.pointer_in(whole[: impostors.HEAD].tobytes()):
            raise ModelError(f"{path.name!r}, the external data of {tensor.name!r}, is {pointer}")
        if not 0 <= start <= stop <= len(whole):
            raise ModelError(
                f"the external data of {tensor.name!r} lies at bytes {start} to {stop}, "
                f"but {path.name!r} has {len(whole)}; is it truncated?"
            )
        return whole[start:stop]

    def _locate(self, name: str, location: str) -> Path:
        if self._path is None:
            raise ModelError(
                f"{name!r} is in the external file {location!r}: load the model by path"
            )
        # A Hugging Face cache links each file of a snapshot into one folder of blobs, so the
        # folder in which the model's own bytes lie counts as the model's too.
        folder, model = self._path.parent.resolve(), self._path.resolve()
        named = Path(os.path.normpath(folder / location.replace("\0", "")))
        real = Path(os.path.realpath(named))
        inside = (
            real.is_relative_to(folder) or real.parent == model.parent or _is_blob(real, folder)
        )
        if os.path.isabs(location) or not named.is_relative_to(folder) or not inside:
            raise ModelError(
                f"the external data of {name!r} leaves the model's folder: {location!r}"
            )
        if not os.path.isfile(real):
            raise ModelError(
                f"the external data of {name!r} is missing: there is no file {str(named)!r}"
            )
        return real


def _read(file: io.BufferedIOBase, start: int, length: int) -> Array:
    data = aligned_empty((length,), _BYTE)
    file.seek(start)
    file.readinto(data.data)
    return data


def _mapped_copies(file: io.BufferedIOBase, stretches: Sequence[tuple[int, int]]) -> list[Array]:
    """`stretches` of `file`, in a private one, so that a packed weight costs no memory."""
    places = []
    with tempfile.TemporaryFile(prefix="jitnet-weights-") as private:
        for start, length in stretches:
            private.write(bytes(-private.tell() % ALIGNMENT))
            places.append(slice(private.tell(), private.tell() + length))
            file.seek(start)
            for done in range(0, length, _CHUNK):
                private.write(file.read(min(_CHUNK, length - done)))
        private.flush()
        whole = np.asarray(np.memmap(private, _BYTE, "r"))
    return [whole[place] for place in places]


def _is_blob(real: Path, folder: Path) -> bool:
    """Whether `real` is a blob of the Hugging Face repository whose snapshot holds `folder`."""
    return real.parent.name == "blobs" and folder.is_relative_to(real.parent.parent / "snapshots")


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
    head = content[: impostors.HEAD]
    otherwise = "truncated, or in another format" if content else "empty"
    if impostors.looks_like_json(head):
        otherwise = "JSON; a layer list is loaded by its path, which must end in .json"
    return ModelError(f"{what} is not an ONNX model: it is {impostors.identify(head) or otherwise}")


def read_file(path: Path) -> tuple[onnx.ModelProto, Weights]:
    """The model at `path`. Its large weights bypass protobuf, which would copy them twice."""
    weights = Weights(path.absolute())
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size < _LARGE:
                return parse(file.read(), str(path)), weights
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
                content = _skeleton(view, str(path), weights)
            weights.lift(file)
    except OSError as error:
        missing = MissingModelError if isinstance(error, FileNotFoundError) else ModelError
        raise missing(f"cannot read the model {path}: {error.strerror}") from None
    return parse(content, str(path)), weights


def read_buffer(content: bytes) -> tuple[onnx.ModelProto, Weights]:
    """What `read_file` gives for a file of `content`."""
    weights, what = Weights(), "the buffer"
    skeleton = content if len(content) < _LARGE else _skeleton(content, what, weights)
    weights.lift(io.BytesIO(content))
    return parse(skeleton, what), weights


def _skeleton(view: mmap.mmap | bytes, what: str, weights: Weights) -> bytes:
    try:
        return b"".join(_without_weights(view, 0, len(view), 0, weights))
    except (IndexError, ValueError):
        raise _not_a_model(view[: impostors.HEAD], what) from None


def _without_weights(
    view: mmap.mmap | bytes, position: int, end: int, level: int, weights: Weights
) -> Iterator[bytes]:
    """The fields of one protobuf message, with each large `raw_data` replaced by a token."""
    while position < end:
        start = position
        tag, position = _varint(view, position)
        header, kind = view[start:position], tag & 7
        if kind not in (0, 1, 2, 5):
            raise ValueError(kind)
        value, position = _varint(view, position) if kind in (0, 2) else (0, position)
        length = {0: 0, 1: 8, 2: value, 5: 4}[kind]
        if position + length > end:
            raise IndexError(position)
        if length < _LARGE or tag >> 3 != _RAW_DATA_PATH[level]:
            yield view[start : position + length]
        else:
            if level + 1 == len(_RAW_DATA_PATH):
                inner = weights.mark(position, length)
            else:
                fields = _without_weights(view, position, position + length, level + 1, weights)
                inner = b"".join(fields)
            yield header + _encoded(len(inner)) + inner
        position += length


def _varint(view: mmap.mmap | bytes, position: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (view[position + count] & 0x7F) << 7 * count
        if view[position + count] < 0x80:
            return value, position + count + 1
    raise ValueError(position)


def _encoded(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
