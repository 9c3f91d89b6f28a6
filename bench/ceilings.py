"""What this machine can do at best: its rate of multiply-adds, and the speed of a copy."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from bench.support import harness
from jitnet.backends.cpu.llvm import toolchain
from jitnet.backends.cpu.runtime import loader
from jitnet.backends.cpu.targets import host

_SUMS, _STEPS = 12, 20_000_000
_LOOP = """\
def kernel(x: "f32*"):
    total, factor = load(at(x, row_iota(0, {sums}) * {lanes}), 0, {lanes}), load(x, 0, {lanes})
    for step in range({steps}):
        total = fma(total, factor, factor)
    store(at(x, row_iota(0, {sums}) * {lanes}), 0, total, {lanes})
"""


def operations_a_second(threads: int) -> float:
    """In float32, in a loop that touches no memory. A multiply-add is two operations."""
    lanes = host().lanes(4)
    source = _LOOP.format(sums=_SUMS, lanes=lanes, steps=_STEPS)
    library = loader.Library(toolchain.object_code(source, host()))
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.functions["kernel"])

    def spin(_: int) -> None:
        sums = np.zeros(_SUMS * lanes, np.float32)
        kernel(ctypes.byref(ctypes.c_void_p(sums.ctypes.data)), None)

    with ThreadPoolExecutor(threads) as pool:
        best = min(harness.seconds(lambda: list(pool.map(spin, range(threads)))) for _ in range(9))
    return 2 * threads * _SUMS * lanes * _STEPS / best


def copy_seconds(x: np.ndarray) -> float:
    """The time to read `x` and write as much, on PyTorch's threads."""
    source, target = torch.from_numpy(x), torch.empty(x.shape)
    return min(harness.seconds(lambda: target.copy_(source), 10) for _ in range(9))
