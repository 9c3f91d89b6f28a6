"""Finds NVIDIA's optional packages: the driver bindings, ptxas and libdevice."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import re
import shutil
import subprocess
from pathlib import Path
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


def _found(finder: str, name: str) -> str | None:
    with contextlib.suppress(AttributeError, RuntimeError):
        if path := getattr(_imported("cuda.pathfinder"), finder)(name):
            return str(path)
    return None


def math_library() -> str:
    """The path of libdevice."""
    if path := _found("find_bitcode_lib", "device"):
        return path
    raise DeviceError(f"CUDA kernels need NVIDIA's math library, libdevice: {_ADVICE}")


def assembler() -> str:
    """The path of ptxas: that of the extra or of a toolkit, or else the one on PATH."""
    if path := _found("find_nvidia_binary_utility", "ptxas") or shutil.which("ptxas"):
        return path
    raise DeviceError(f"CUDA kernels need NVIDIA's assembler, ptxas: {_ADVICE}")


def _assembler_version() -> str:
    try:
        return subprocess.check_output([assembler(), "--version"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise DeviceError(f"NVIDIA's assembler does not run ({error}): {_ADVICE}") from None


@functools.cache
def fingerprint() -> str:
    """Identifies ptxas and libdevice in cache keys. Without them it is empty: nothing compiles."""
    try:
        return _assembler_version() + hashlib.sha256(Path(math_library()).read_bytes()).hexdigest()
    except DeviceError:
        return ""


def check_driver(version: int) -> None:
    """Refuses a driver of an older major version than the packages. 12.4 is given as 12040."""
    majors = [binding("driver").CUDA_VERSION // 1000]
    majors += map(int, re.findall(r"release (\d+)", fingerprint()))
    if version // 1000 < max(majors):
        advice = "update the driver to 580 or later"
        if version >= 12000:
            advice += ', or uninstall nvidia-cuda-nvcc and install "jitnet[cuda12]"'
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, but the "
            f"installed packages are for CUDA {max(majors)}: {advice}"
        )
