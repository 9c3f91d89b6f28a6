"""A thin wrapper of the CUDA driver API, for one GPU.

All work goes to the legacy default stream. PyTorch and CuPy use it too unless told otherwise.
Neither DLPack nor the CUDA array interface tells both sides the other's stream, or keeps a stream
alive, so work on any other stream is ordered by fences across the whole context.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jitnet.backends.cuda.runtime import packages
from jitnet.backends.cuda.targets import Target
from jitnet.errors import DeviceError, OutOfMemoryError

STREAM = 1
"""The handle of the legacy default stream, in the driver and in DLPack."""
DEFAULT_STREAMS = 0, STREAM
"""Its spellings: PyTorch gives the null handle."""

_CONTEXT_EVENTS = 12050  # the first driver version with cuCtxRecordEvent and cuCtxWaitEvent
_MAX_ARGUMENTS = 512
_OUT_OF_MEMORY = 2


def _checked(reply: tuple[Any, ...]) -> Any:
    """Unpacks a driver call's (status, result), and raises on an error."""
    status, *results = reply
    if status:
        kind = OutOfMemoryError if status == _OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver reports {status.name}")
    return results[0] if results else None


@functools.cache
def _driver() -> Any:
    driver = packages.binding("driver")
    try:
        _checked(driver.cuInit(0))
    except (DeviceError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"CUDA needs an NVIDIA GPU and its driver: {reason}") from None
    packages.check_driver(_checked(driver.cuDriverGetVersion()))
    return driver


def count() -> int:
    """How many GPUs there are. Raises where CUDA cannot be used at all."""
    return int(_checked(_driver().cuDeviceGetCount()))


class Handle:
    """A driver object, which is destroyed at the first synchronization after this is dropped."""

    def __init__(self, value: Any) -> None:
        self.value = value


class LaunchConfig(NamedTuple):
    """A kernel's grid, block and dynamic shared memory."""

    blocks: int
    threads: int
    shared_bytes: int
    pdl: bool
    """Programmatic dependent launch: it may start early, and waits for its predecessor itself."""
    copies: int = 1
    """The grid's y dimension, which runs equal launches as one."""


@functools.lru_cache(maxsize=4096)
def _configuration(dims: LaunchConfig, stream: int) -> Any:
    api = _driver()
    overlap, config = api.CUlaunchAttribute(), api.CUlaunchConfig()
    overlap.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = dims.blocks, dims.copies, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = dims.threads, 1, 1
    config.sharedMemBytes, config.hStream = dims.shared_bytes, stream
    config.attrs, config.numAttrs = [overlap], int(dims.pdl)
    return config


def _describe(api: Any, device: Any) -> Target:
    """The generation and the limits of a card."""

    def attribute(name: str) -> int:
        key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(api.cuDeviceGetAttribute(key, device)))

    return Target(
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") or attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
        attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
    )


class Driver:
    """A GPU's primary context. Call its methods inside `with driver:`, which takes its lock."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._api = ordinal, _driver()
        api, self._lock = self._api, threading.RLock()
        device = _checked(api.cuDeviceGet(ordinal))
        self._context = _checked(api.cuDevicePrimaryCtxRetain(device))
        self.target = _describe(api, device)
        self._has_context_events = _checked(api.cuDriverGetVersion()) >= _CONTEXT_EVENTS
        self._stream = api.CUstream(STREAM)
        self.is_capturing = False
        """Whether launches are being recorded in a CUDA graph, and not run."""
        self._dropped: list[tuple[Callable[[Any], Any], Any]] = []
        self._words = (ctypes.c_int64 * _MAX_ARGUMENTS)()
        start = ctypes.addressof(self._words)
        addresses = range(start, start + 8 * _MAX_ARGUMENTS, 8)
        self._pointers = (ctypes.c_int64 * _MAX_ARGUMENTS)(*addresses)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._api.cuCtxPushCurrent(self._context)

    def __exit__(self, *_: object) -> None:
        self._api.cuCtxPopCurrent()
        self._lock.release()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's current device, for another library's code. It takes no lock."""
        _checked(self._api.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def _handle(self, value: Any, destroy: Callable[[Any], Any], owner: Any) -> Handle:
        """The GPU may still be using what is dropped, so it is destroyed after the next wait."""
        handle = Handle(value)
        weakref.finalize(handle, self._dropped.append, (destroy, owner)).atexit = False
        return handle

    def synchronize(self) -> None:
        """Waits for all work that has been started."""
        dropped = len(self._dropped)
        _checked(self._api.cuStreamSynchronize(self._stream))
        for _ in range(dropped):
            destroy, value = self._dropped.pop(0)
            destroy(value)

    def allocate(self, size: int) -> int:
        """The address of fresh device memory."""
        return int(_checked(self._api.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        """Frees device memory, once all work is done."""
        _checked(self._api.cuMemFree(address))

    def memory(self) -> tuple[int, int]:
        """The free and the total bytes."""
        return tuple(self._api.cuMemGetInfo()[1:])

    def pinned(self, size: int) -> int:
        """The address of host memory that the GPU can reach under the same address."""
        return int(_checked(self._api.cuMemHostAlloc(size, 0)))

    def copy(self, target: int, source: int, size: int) -> None:
        """Starts a copy. Either side is device memory or pinned."""
        _checked(self._api.cuMemcpyAsync(target, source, size, self._stream))

    def load(self, cubin: bytes, shared_bytes: int) -> Handle:
        """Loads the kernel in `cubin`."""
        api = self._api
        module = _checked(api.cuModuleLoadData(cubin))
        function = _checked(api.cuModuleGetFunction(module, b"kernel"))
        limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(api.cuFuncSetAttribute(function, limit, shared_bytes))
        return self._handle(function, api.cuModuleUnload, module)

    def launch(self, kernel: Handle, dims: LaunchConfig, words: Sequence[int]) -> None:
        """Launches `kernel` with 64-bit arguments."""
        struct.pack_into(f"{len(words)}q", self._words, 0, *words)
        config, pointers = _configuration(dims, int(self._stream)), ctypes.addressof(self._pointers)
        _checked(self._api.cuLaunchKernelEx(config, kernel.value, pointers, 0))

    @functools.cached_property
    def _event(self) -> Any:
        return _checked(self._api.cuEventCreate(self._api.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def record_event(self) -> None:
        """Records an event after the work started so far."""
        _checked(self._api.cuEventRecord(self._event, self._stream))

    def wait_event(self) -> None:
        """Blocks until the work before the last `record_event` is done."""
        _checked(self._api.cuEventSynchronize(self._event))

    @functools.cached_property
    def _side_stream(self) -> Any:
        return _checked(self._api.cuStreamCreate(self._api.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @contextlib.contextmanager
    def capturing_on(self, stream: Any) -> Iterator[None]:
        """Sends launches to `stream`, which is being captured."""
        usual, self._stream, self.is_capturing = self._stream, stream, True
        try:
            yield
        finally:
            self._stream, self.is_capturing = usual, False

    def capture(self, work: Callable[[], object]) -> Handle:
        """Captures the launches and events of `work` as a CUDA graph, without running them."""
        api = self._api
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(api.cuStreamBeginCapture(self._side_stream, mode))
        with contextlib.ExitStack() as cleanup:
            try:
                with self.capturing_on(self._side_stream):
                    work()
            finally:
                status, graph = api.cuStreamEndCapture(self._side_stream)
                if not status:
                    cleanup.callback(api.cuGraphDestroy, graph)
            ready = _checked(api.cuGraphInstantiate(_checked((status, graph)), 0))
        return self._handle(ready, api.cuGraphExecDestroy, ready)

    def replay(self, graph: Handle) -> None:
        """Launches a CUDA graph."""
        _checked(self._api.cuGraphLaunch(graph.value, self._stream))

    def timing_event(self) -> Handle:
        """Records a timing event in the graph that is being captured."""
        api, event = self._api, _checked(self._api.cuEventCreate(0))
        flag = api.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
        _checked(api.cuEventRecordWithFlags(event, self._stream, flag))
        return self._handle(event, api.cuEventDestroy, event)

    def nanoseconds(self, start: Handle, stop: Handle) -> int:
        """The time between two completed timing events."""
        return int(_checked(self._api.cuEventElapsedTime(start.value, stop.value)) * 1e6)

    @functools.cached_property
    def _fence(self) -> Any:
        """A wait refers to an event's latest record, so one event serves all of them."""
        return _checked(self._api.cuEventCreate(self._api.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def order(self, first: int, second: int) -> None:
        """Has the stream `second` wait for all that has been started on `first`."""
        _checked(self._api.cuEventRecord(self._fence, first))
        _checked(self._api.cuStreamWaitEvent(second, self._fence, 0))

    def wait_for_others(self) -> None:
        """Has our stream wait for all that has been started on any stream."""
        if self._has_context_events:
            _checked(self._api.cuCtxRecordEvent(self._context, self._fence))
            _checked(self._api.cuStreamWaitEvent(self._stream, self._fence, 0))
        else:
            _checked(self._api.cuCtxSynchronize())

    def make_others_wait(self) -> None:
        """Has every stream wait for all that has been started on ours."""
        if self._has_context_events:
            _checked(self._api.cuEventRecord(self._fence, self._stream))
            _checked(self._api.cuCtxWaitEvent(self._context, self._fence))
        else:
            self.synchronize()

    @contextlib.contextmanager
    def fenced(self) -> Iterator[None]:
        """`with driver:`, for work that must follow and precede that of all other streams."""
        with self:
            self.wait_for_others()
            try:
                yield
            finally:
                self.make_others_wait()


def ordinal_of(address: int) -> int:
    """The GPU whose memory holds `address`."""
    api = _driver()
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_checked(api.cuPointerGetAttribute(attribute, address)))
