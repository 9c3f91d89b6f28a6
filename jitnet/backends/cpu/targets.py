"""The CPUs that kernels are generated for."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from typing import NamedTuple

import numpy as np

from jitnet.utils.lazy import LazyModule

llvm = LazyModule("llvmlite.binding")

RUNNER = "# the plan runner"
"""A placeholder source that makes the toolchain compile the plan runner."""

_ARM_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13)}
"""Features that LLVM does not detect: an entry of Linux's auxiliary vector, and a bit of it."""

_IDENTITY = (
    rb"(?m)^(?:vendor_id|cpu family|model|stepping|flags|Features|CPU implementer|CPU part).*"
)
"""The lines of /proc/cpuinfo that LLVM's choice of a target can depend on."""

_LEVEL_3 = "cx16 sahf popcnt crc32 sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_IMPLIED = {
    "x86-64-v3": _LEVEL_3,
    "x86-64-v4": f"{_LEVEL_3} avx512f avx512bw avx512cd avx512dq avx512vl",
    "generic": "neon",
}
"""The features that code for each of `ARCHITECTURES` may use."""


class Target(NamedTuple):
    """A CPU as LLVM names it, and its vector registers' size and number."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    def has(self, feature: str) -> bool:
        """Whether `feature`, as LLVM names it, is switched on."""
        return f"+{feature}" in self.features.split(",")

    def runs(self, generic: Target) -> bool:
        """Whether it can run code for `generic`, which is one of `ARCHITECTURES`."""
        is_alike = self.triple.split("-")[0] == generic.triple.split("-")[0]
        features = _IMPLIED[generic.cpu].split()
        return is_alike and self.triple.endswith("linux-gnu") and all(map(self.has, features))

    @property
    def missing(self) -> frozenset[str]:
        """Which of "fma" and "f16c" an x86 lacks. LLVM would emit library calls for them."""
        optional = ("fma", "f16c") if self.triple.startswith("x86") else ()
        return frozenset(feature for feature in optional if not self.has(feature))

    def lanes(self, itemsize: int) -> int:
        """The elements in one register. Types under four bytes count as float32."""
        return self.vector_bytes // max(itemsize, 4)


ARCHITECTURES = {
    "avx2": Target("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+fma,+f16c", 32, 16),
    "avx512": Target("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx2,+avx512bw,+fma,+f16c", 64, 32),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32),
}


@functools.cache
def host() -> Target:
    """This machine."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith("aarch64") and "linux" in triple:
        auxiliary = ctypes.CDLL(None).getauxval
        for name, (entry, bit) in _ARM_CAPABILITIES.items():
            features[name] = bool(auxiliary(ctypes.c_ulong(entry)) >> bit & 1)
    if "darwin" in triple:  # the linker reads only ELF, and Apple's Arm ABI reserves a register
        triple = f"{triple.split('-')[0]}-unknown-none-elf"
        features.update({"reserve-x18": True} if triple.startswith("arm") else {})
    if features.get("avx512f"):
        vectors = 64, 32
    else:
        vectors = (32 if features.get("avx") else 16), (16 if triple.startswith("x86") else 32)
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), *vectors)


def host_stamp() -> bytes | None:
    """Changes whenever `host` does, and needs no LLVM. It is None without /proc.

    An emulator may show the real processor's file, so it includes what numpy has detected.
    """
    try:
        with open("/proc/cpuinfo", "rb") as file:
            first = file.read(8192).partition(b"\n\n")[0]
    except OSError:
        return None
    detected = np.show_config("dicts").get("SIMD Extensions")
    return repr((os.uname().machine, re.findall(_IDENTITY, first), detected)).encode()
