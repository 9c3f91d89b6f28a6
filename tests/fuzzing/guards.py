"""Devices on which a stray read or write cannot go unseen, nor an element that is left unwritten.

Each operand, result, weight and inner buffer lies alone, starts as poison, and has a page that
nothing may touch at one of its ends. A card has no such pages, so there it has poison all around.
"""

import contextlib
import ctypes
import math
import mmap
import weakref
from unittest import mock

import emulation
import numpy as np

import jitnet as jn
from jitnet.backends.cpu.backend import CpuBackend
from jitnet.backends.cpu.runtime import execution
from jitnet.backends.cuda.backend import CudaBackend
from jitnet.backends.cuda.runtime.arrays import DeviceArray
from jitnet.backends.cuda.targets import VECTOR
from jitnet.runtime.compiled_plan import BUFFER, LOOP, CompiledPlan
from jitnet.runtime.devices import backend_of

BYTE, PAGE = np.dtype("uint8"), mmap.PAGESIZE
LARGEST = 1 << 27  # bytes; a damaged file may ask for any number, and all would be poisoned
FORBIDDEN, READ_ONLY = 0, mmap.PROT_READ


def poison(size):
    """Bytes that are NaN as any float, and huge as any integer."""
    return np.full(size // 2, 0x7FFF, "<u2").view(BYTE)


def protect(pages, allowed):
    address, length = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes)
    if length:  # qemu refuses an empty range
        assert ctypes.CDLL(None).mprotect(address, length, allowed) == 0


def between_guards(size, alignment, at_end):
    """Poisoned pages between two forbidden ones, and where in them `size` bytes touch one."""
    if size > LARGEST:
        raise jn.OutOfMemoryError(f"a guarded buffer can have {LARGEST} bytes, not {size}")
    room = -(-size // PAGE) * PAGE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), BYTE)
    protect(whole[:PAGE], FORBIDDEN)
    protect(whole[-PAGE:], FORBIDDEN)
    whole[PAGE:-PAGE] = poison(room)
    return whole[PAGE:-PAGE], (room - size) // alignment * alignment * at_end


class Guarded:
    """What the guarded backends share."""

    def __init__(self, backend):
        vars(self).update(vars(backend), _constants=weakref.WeakValueDictionary())
        self.at_end, self.blocks = True, []

    def check_margins(self):
        for block, start, size in self.blocks:
            found = self.read(block)
            changed = np.flatnonzero(found != poison(len(found))) - start
            stray = changed[(changed < 0) | (changed >= size)]
            assert not stray.size, f"byte {stray[0]} of a buffer of {size} bytes was written"


class GuardedCpu(Guarded, CpuBackend):
    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        block, start = between_guards(size, dtype.itemsize, self.at_end)
        self.blocks.append((block, start, size))
        return block[start : start + size].view(dtype).reshape(shape)

    def write(self, array):
        storage = self.empty(array.shape, array.dtype.newbyteorder("="))
        storage[...] = array
        protect(self.blocks[-1][0], READ_ONLY)
        return storage

    constant = write


class GuardedGpu(Guarded, CudaBackend):
    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        if isinstance(self.memory.driver, emulation.Driver):
            pages, start = between_guards(size, VECTOR, self.at_end)
            block = DeviceArray(self.memory, pages.shape, BYTE, pages.ctypes.data, pages)
        else:
            filling, start = poison(size + size % 2 + 2 * PAGE), PAGE
            block = DeviceArray(self.memory, filling.shape, BYTE)
            with self.memory.driver:
                self.memory.upload(block.address, filling.ctypes.data, filling.nbytes)
        self.blocks.append((block, start, size))
        return DeviceArray(self.memory, shape, dtype, block.address + start, block)


def steering(steps):
    """The buffers that hold a loop's count or condition."""
    for tag, *fields in steps:
        if tag == LOOP:
            limit, _, _, condition, body = fields
            yield from (x[1] for x in (limit, condition) if type(x) is tuple and x[0] == BUFFER)
            yield from steering(body)


def placed_apart(plan, sizes, room=None, usual=CompiledPlan.assign_buffers):
    """`CompiledPlan.assign_buffers`, with only the buffers that steer a loop left in the arena."""
    placement, data = usual(plan, sizes, room), plan.data
    if not isinstance(plan.backend, Guarded):
        return placement
    kept = {*steering(data.steps), *(buffer for _, buffer in data.loop_slots)}
    buffers, arena = plan.place_buffers(placement.capacities)
    for number, (kind, _, _) in enumerate(data.buffers):
        if number not in kept:
            length, itemsize, _, _ = data.kinds[kind]
            buffers[number] = plan.backend.empty((sizes[length],), np.dtype(f"u{itemsize}"))
    runner_at = plan.backend.prepare(plan.command_list(buffers, arena if kept else 0))
    return placement._replace(runner_at=lambda sizes: Holding(runner_at(sizes), buffers))


class Holding:
    """A runner that keeps its buffers alive, and gets fresh scratch memory for each run."""

    def __init__(self, run, buffers):
        self.run, self.buffers = run, buffers

    def __call__(self, *given):
        def scratch(shape, _):
            pages, start = between_guards(*shape, 64, at_end=True)
            return pages[start:]

        with mock.patch.multiple(execution, IDLE=[], aligned_empty=scratch):
            return self.run(*given)


@contextlib.contextmanager
def guarded(device, at_end=True):
    """The name of a guarded copy of `device`, whose buffers end at a guard or else start at one."""
    if (name := f"guarded-{device}") not in jn.devices():
        kind = GuardedGpu if isinstance(backend_of(device), CudaBackend) else GuardedCpu
        jn.register_backend(name, kind(backend_of(device)))
    backend = backend_of(name)
    backend.at_end, backend.blocks = at_end, []
    with mock.patch.object(CompiledPlan, "assign_buffers", placed_apart):
        yield name
    backend.check_margins()
