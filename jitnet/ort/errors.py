"""onnxruntime's exception classes, and the translation of jitnet's errors to them.

A translated error has both classes, so a handler that was written for either library catches it.
"""

from __future__ import annotations

import functools
from typing import Any

from jitnet.errors import (
    ArgumentError,
    BoundsError,
    EmptyModelError,
    InputError,
    JitnetError,
    MissingModelError,
    OutOfMemoryError,
    UndefinedTensorError,
    UnreadableModelError,
    UnsupportedError,
)


class Status(JitnetError):
    """A failure with one of onnxruntime's status codes, which programs look for in the message."""

    _code: str

    def __init_subclass__(cls, code: str = "") -> None:
        if code:
            cls._code = code


class Fail(Status, code="1 : FAIL"):
    """A node failed, a run was terminated, or no other class applies."""


class InvalidArgument(Status, code="2 : INVALID_ARGUMENT"):
    """A name, a type, a shape or an index is wrong."""


class NoSuchFile(Status, code="3 : NO_SUCHFILE"):
    """The model's file does not exist."""


class RuntimeException(Status, code="6 : RUNTIME_EXCEPTION"):
    """A run needs more memory than there is."""


class InvalidProtobuf(Status, code="7 : INVALID_PROTOBUF"):
    """The file is not an ONNX model."""


class NotImplemented(Status, code="9 : NOT_IMPLEMENTED"):
    """jitnet lacks a valid node, or an option that would change the results."""


class InvalidGraph(Status, code="10 : INVALID_GRAPH"):
    """A node does not follow its schema."""


# Programs name the rest in their handlers. Their causes do not arise in jitnet.
NoModel, EngineError, ModelLoaded, EPFail = (
    type(name, (Status,), {}) for name in ("NoModel", "EngineError", "ModelLoaded", "EPFail")
)
ModelLoadCanceled, ModelRequiresCompilation, NotFound, DeviceReset = (
    type(name, (Status,), {})
    for name in ("ModelLoadCanceled", "ModelRequiresCompilation", "NotFound", "DeviceReset")
)

_BY_CAUSE: dict[type[BaseException], type[Status]] = {
    MissingModelError: NoSuchFile,
    UnreadableModelError: InvalidProtobuf,
    EmptyModelError: InvalidArgument,
    UndefinedTensorError: InvalidArgument,
    ArgumentError: InvalidArgument,
    InputError: InvalidArgument,
    BoundsError: InvalidArgument,
    UnsupportedError: NotImplemented,
    OutOfMemoryError: RuntimeException,
}


@functools.cache
def _combined(first: type, second: type) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return both, (first, second, *self.args)

    bases = (first, second) if issubclass(first, Status) else (second, first)
    return type(first.__name__, bases, {"__reduce__": reduce, "__module__": __name__})


def both(first: Any, second: Any, *message: str) -> Exception:
    """An error of both classes, under the name of the first."""
    is_needed = not issubclass(second, first)
    kind: type[Exception] = _combined(first, second) if is_needed else second
    return kind(*message)


def translated(error: Exception, kind: type[Exception] | None = None) -> Exception:
    """`error` as a `kind` too; by default, as the class that onnxruntime has for its cause."""
    causes = (_BY_CAUSE[base] for base in type(error).__mro__ if base in _BY_CAUSE)
    kind = kind or next(causes, Fail)
    if isinstance(error, kind):
        return error
    prefix = f"[ONNXRuntimeError] : {kind._code} : " if issubclass(kind, Status) else ""
    result = both(kind, type(error), f"{prefix}{error}")
    return result.with_traceback(error.__traceback__)


def misuse(message: str) -> Exception:
    """An ArgumentError for what onnxruntime reports as a plain RuntimeError."""
    return both(RuntimeError, ArgumentError, message)


def refusal(what: str) -> Exception:
    """The error for a feature of onnxruntime that jitnet does not have."""
    return translated(UnsupportedError(f"jitnet does not support {what}"))
