"""Flush-to-zero mode for one thread. x86 multiplies a denormal about a hundred times slower."""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any

from jitnet.errors import UnsupportedError

_Environment = ctypes.c_uint32 * 8  # at least as large as Linux's fenv_t
_FLAGS = {"x86_64": (7, 1 << 15 | 1 << 6), "aarch64": (0, 1 << 24)}
"""A word of fenv_t and its bits: FTZ and DAZ in MXCSR, or FZ in FPCR."""


@functools.cache
def _library() -> Any:
    if platform.system() != "Linux" or platform.machine() not in _FLAGS:
        raise UnsupportedError("denormals can be flushed only on Linux, on x86-64 or AArch64")
    return ctypes.PyDLL("libm.so.6")


def flushed(function: Callable[..., int], *args: int) -> int:
    """Calls `function` with denormal operands and results taken as zero."""
    libm, saved = _library(), _Environment()
    libm.fegetenv(saved)
    word, bits = _FLAGS[platform.machine()]
    changed = _Environment(*saved)
    changed[word] |= bits
    try:
        libm.fesetenv(changed)
        return function(*args)
    finally:
        libm.fesetenv(saved)
