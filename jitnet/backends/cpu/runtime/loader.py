"""Maps linked kernels into this process.

LLVM's own JIT linker would do, but importing and running it takes a sixth of a warm start.
"""

from __future__ import annotations

import ctypes
import marshal
import mmap
import os
import weakref
from typing import NamedTuple

from jitnet.errors import CompileError

_PROCESS = ctypes.PyDLL(None, use_errno=True)
_PROCESS.mmap.restype = ctypes.c_int64


class Image(NamedTuple):
    """Code and read-only data that run at the start of any page."""

    memory: bytes
    exports: tuple[tuple[str, int], ...]
    """The name and offset of each function."""
    addresses: tuple[tuple[int, str, int], ...]
    """Each absolute address's offset, base (a C symbol, or "" for the image) and addend."""

    def encoded(self) -> bytes:
        """What `Library` takes."""
        return marshal.dumps(tuple(self), 2)


class Library:
    """A mapped image, with its `functions`' addresses by name. Dropping it unmaps the code."""

    def __init__(self, encoded: bytes) -> None:
        image = Image._make(marshal.loads(encoded))
        size, flags = len(image.memory), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start = _call("mmap", 0, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        # Unlike an `mmap.mmap`, it stays mapped at exit, when daemon threads may still be in it.
        weakref.finalize(self, _call, "munmap", start, size).atexit = False
        ctypes.memmove(start, image.memory, size)
        for place, base, addend in image.addresses:
            target = (_address(base) if base else start) + addend
            ctypes.c_uint64.from_address(start + place).value = target
        # On AArch64 the OS also syncs the instruction cache, when a page turns executable.
        _call("mprotect", start, size, mmap.PROT_READ | mmap.PROT_EXEC)
        self.functions = {name: start + offset for name, offset in image.exports}


def _call(name: str, *arguments: int) -> int:
    function = getattr(_PROCESS, name)
    if (result := int(function(*map(ctypes.c_int64, arguments)))) == -1:
        raise CompileError(f"cannot load a kernel: {name}: {os.strerror(ctypes.get_errno())}")
    return result


def _address(symbol: str) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(_PROCESS, symbol))
    except ValueError:
        raise CompileError(f"a kernel calls {symbol}, which this process lacks") from None
