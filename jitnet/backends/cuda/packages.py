"""NVIDIA's packages, which are optional."""

from __future__ import annotations

import contextlib
import functools
import importlib
import shutil
from typing import Any

from jitnet.errors import DeviceError

_ADVICE = 'install "jitnet[cuda13]", or "jitnet[cuda12]" for a driver older than 580'


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DeviceError(f"CUDA needs NVIDIA's packages ({error}): {_ADVICE}") from None


def binding(name: str) -> Any:
    """A module of cuda.bindings."""
    return _imported(f"cuda.bindings.{name}")


def _found(finder: str, name: str, what: str) -> str:
    with contextlib.suppress(AttributeError, RuntimeError):
        if path := getattr(_imported("cuda.pathfinder"), finder)(name):
            return str(path)
    raise DeviceError(f"CUDA kernels need NVIDIA's {what}: {_ADVICE}")


def math_library() -> str:
    """The path of libdevice."""
    return _found("find_bitcode_lib", "device", "math library, libdevice")


@functools.cache
def assembler() -> str:
    """The path of ptxas."""
    try:
        return _found("find_nvidia_binary_utility", "ptxas", "assembler, ptxas")
    except DeviceError:
        if path := shutil.which("ptxas"):
            return path
        raise
