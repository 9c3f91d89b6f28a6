"""Format sniffing by magic bytes, to say what a file is when it is not the expected format."""

from __future__ import annotations

import re

HEAD = 64
"""How many leading bytes of a file are needed to identify it."""

_START = rb"(\xef\xbb\xbf)?\s*"
_LFS = rb"version https://git-lfs"
_KINDS = {
    _LFS: "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb".{4}\0{4}\{": "a safetensors file, which has weights but no graph; export the model to ONNX",
    rb".{4}TFL3": "a TensorFlow Lite model; convert it to ONNX",
    rb".{4}ORTM": "in onnxruntime's own .ort format; use the .onnx file that it was made from",
    _START + rb"<": "an HTML or XML page, perhaps an error page from a download",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz; export it to ONNX",
    rb"\x80[\x02-\x05]": "a Python pickle, such as an old PyTorch checkpoint; export it to ONNX",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; export it to ONNX",
    rb"\x93NUMPY": "a numpy array",
    rb"GGUF": "a GGUF file; export the model to ONNX",
    rb"\x1f\x8b": "compressed with gzip; unpack it",
}


def identify(head: bytes) -> str | None:
    """Describes the format of a file that starts with `head`, with advice; None if unknown."""
    return next((kind for magic, kind in _KINDS.items() if re.match(magic, head, re.DOTALL)), None)


def looks_like_json(head: bytes) -> bool:
    return bool(re.match(_START + rb"\{", head))


def pointer_in(head: bytes) -> str | None:
    """Detects only a Git LFS pointer, since raw weights may match a short magic by chance."""
    return _KINDS[_LFS] if head.startswith(_LFS) else None
