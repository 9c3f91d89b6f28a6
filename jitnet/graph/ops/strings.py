"""Host ops for strings and encoded images."""

from __future__ import annotations

import io
import operator
import re
from collections.abc import Callable, Sequence

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import DTypeError, ShapeError, UnsupportedError
from jitnet.graph.ir.values import STRING, has_strings, map_elements
from jitnet.graph.ops.host_op import HostOp
from jitnet.graph.ops.registry import converts
from jitnet.graph.ops.scan_steps import DOMAIN
from jitnet.graph.ops.string_tables import Table

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")


def _text(x: Array) -> Array:
    if x.dtype != STRING:
        raise DTypeError(f"expected strings, but got {x.dtype}")
    return x


@converts("StringConcat", since=20)
@HostOp
def string_concat(a: Array, b: Array) -> Array:
    jl.broadcast_shapes(a.shape, b.shape)
    return map_elements(operator.add, _text(a), _text(b))


@converts("StringSplit", since=20)
@HostOp
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    texts: list[str] = _text(x).ravel().tolist()
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    width = max(map(len, rows), default=0)
    pieces = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
    counts = np.array(list(map(len, rows)), np.int64)
    return pieces.reshape(*x.shape, width), counts.reshape(x.shape)


@converts("StringNormalizer", since=10, case_change_action=_CASES)
@HostOp
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case follows Unicode's default rules in every `locale`."""
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ShapeError(f"expected the shape (C,) or (1, C), but got {x.shape}")
    compared = _CASES["NONE" if is_case_sensitive else "LOWER"]
    stopped = set(map(compared, stopwords))
    kept = [word for word in _text(x).flat if compared(word) not in stopped] or [""]
    words = np.array(kept, STRING).reshape(*x.shape[:-1], -1)
    return map_elements(_CASES[case_change_action], words)


@converts("RegexFullMatch", since=20)
@HostOp
def regex_full_match(x: Array, *, pattern: str = "") -> Array:
    """Uses Python's regex syntax for RE2's, with \\d, \\s and \\w restricted to ASCII as in RE2."""
    try:
        if _POSIX_CLASS.search(pattern):
            raise re.error("a class such as [:alpha:] must be spelled out")
        matches = re.compile(pattern, re.ASCII).fullmatch
    except re.error as error:
        raise UnsupportedError(f"the pattern {pattern!r} is not supported: {error}") from None
    return map_elements(lambda text: matches(text) is not None, _text(x), dtype=bool)


@converts("Lookup", domain=DOMAIN)
@HostOp
def lookup(x: Array, *, of_strings: Table | None = None, of_numbers: Table | None = None) -> Array:
    """An internal node (see `string_tables.py`): maps `x` through the table for its type."""
    table, wanted = (of_strings, "numbers") if has_strings(x) else (of_numbers, "strings")
    if table is None:
        raise DTypeError(f"the keys of its table are {wanted}, but its input holds none")
    indices = [table.positions.get(key if key == key else None, -1) for key in x.ravel().tolist()]
    return table.values[indices].reshape(x.shape)


@converts("ImageDecoder", since=20, pixel_format=("RGB", "BGR", "Grayscale"))
@HostOp
def image_decoder(stream: Array, *, pixel_format: str = "RGB") -> Array:
    """The pixels as (height, width, channels), or an empty array if decoding fails."""
    try:
        from PIL import Image  # an optional extra
    except ImportError:
        raise UnsupportedError(
            "decoding images needs Pillow: pip install 'jitnet[images]'"
        ) from None
    mode, channels = ("L", 1) if pixel_format == "Grayscale" else ("RGB", 3)
    formats = "BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=formats) as image:
            pixels = np.array(image.convert(mode)).reshape(image.height, image.width, channels)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.empty((0, 0, channels), np.uint8)
    return pixels[..., ::-1].copy() if pixel_format == "BGR" else pixels
