"""NVIDIA's packages, which are optional."""

from __future__ import annotations

import importlib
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


def math_library() -> str:
    """The path of libdevice, which has the functions that are no polynomials of ours."""
    try:
        return str(_imported("cuda.pathfinder").find_bitcode_lib("device"))
    except (AttributeError, RuntimeError):
        raise DeviceError(f"this kernel needs CUDA's math library, libdevice: {_ADVICE}") from None
