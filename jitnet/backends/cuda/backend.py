"""The backend protocol for NVIDIA GPUs, and the choice of a schedule for each kernel."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.backends.compilation import Toolchain
from jitnet.backends.cuda.codegen import atomic, counting_sort, depthwise, loop_nest, scatter, sort
from jitnet.backends.cuda.codegen.attention import flash
from jitnet.backends.cuda.codegen.attention.config import FlashConfig
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm import select as gemm
from jitnet.backends.cuda.cost_model import CudaCostModel
from jitnet.backends.cuda.runtime import packages
from jitnet.backends.cuda.runtime.arrays import DeviceArray
from jitnet.backends.cuda.runtime.driver import Driver
from jitnet.backends.cuda.runtime.execution import CudaExecution, CudaKernel
from jitnet.backends.cuda.runtime.memory import DeviceMemory
from jitnet.backends.cuda.targets import ARCHITECTURES, Target
from jitnet.backends.host import plain
from jitnet.backends.protocol import CommandList, Runner, ScheduledKernel
from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import schedule_name
from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.errors import DeviceError
from jitnet.utils.identity import IdentityKey
from jitnet.utils.memory import drop_pages


class CudaBackend:
    """Generates kernels for one compute capability. If made by `on`, it also runs them."""

    runtime_library: Sequence[ScheduledKernel] = ()
    memory: DeviceMemory

    def __init__(self, machine: Target) -> None:
        self._machine, self.cost_model = machine, CudaCostModel(machine)
        self.target = f"cuda:sm_{machine.capability}"
        module = "jitnet.backends.cuda.llvm.toolchain"
        self._toolchain = Toolchain(module, machine, packages.fingerprint())
        self._constants = weakref.WeakValueDictionary[IdentityKey, DeviceArray]()

    @classmethod
    def on(cls, driver: Driver, capability: int | None = None) -> CudaBackend:
        """The backend for a GPU that is present, or for an older `capability` that it runs."""
        card = driver.target
        if card.capability < min(target.capability for target in ARCHITECTURES.values()):
            raise DeviceError(f"this GPU is sm_{card.capability}; the oldest that works is sm_60")
        backend = cls(card.as_generation(capability) if capability else card)
        backend.memory = DeviceMemory(driver)
        return backend

    def write(self, array: Array) -> DeviceArray:
        array = plain(array)
        storage = self.empty(array.shape, array.dtype)
        with self.memory.driver:
            self.memory.upload(storage.address, array.ctypes.data, array.nbytes)
        return storage

    def constant(self, array: Array) -> DeviceArray:
        """Uploads `array` once, and returns the same storage while that is alive."""
        if (storage := self._constants.get(IdentityKey(array))) is None:
            storage = self._constants[IdentityKey(array)] = self.write(array)
            drop_pages(array)
        return storage

    def read(self, storage: DeviceArray) -> Array:
        array = np.empty(storage.shape, storage.dtype)
        with self.memory.driver:
            if storage.on_side_stream:
                self.memory.driver.wait_for_others()
            self.memory.download(array.ctypes.data, storage.address, array.nbytes)
        return array

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return DeviceArray(self.memory, shape, dtype)

    def trim(self) -> None:
        """Empties the pool, so that other libraries can have that memory."""
        with self.memory.driver:
            self.memory.release()

    def synchronize(self) -> None:
        with self.memory.driver:
            self.memory.synchronize()

    def check(self) -> None:
        """Raises a failed bounds check, waiting only for the last kernel that has one."""
        with self.memory.driver:
            self.memory.check()

    def schedule(self, kernel: Kernel) -> ScheduledKernel:
        """Picks a schedule for `kernel`, and emits its source."""
        match kernel.pattern:
            case Contraction():
                kernel = gemm.configure(kernel, self._machine)
            case BackToBackGemm() as pattern:
                kernel = flash.configure(kernel, pattern, self._machine)
        return self._package(kernel, *_emit(kernel, self._machine))

    def _package(self, kernel: Kernel, name: str, emitter: CudaEmitter) -> CudaKernel:
        source, other = emitter.text(), emitter.small_version
        return CudaKernel(
            kernel,
            name,
            source,
            self._toolchain.digest(source),
            **emitter.function.needs(),
            small_version=self._package(kernel, name, other) if other else None,
            blocks=emitter.blocks,
            threads=emitter.threads,
            shared_bytes=emitter.shared_bytes,
            max_blocks=emitter.max_blocks,
        )

    def compile(
        self, kernels: Sequence[ScheduledKernel]
    ) -> Iterator[tuple[ScheduledKernel, bytes]]:
        """Yields the cubin of each kernel."""
        return self._toolchain.compile(kernels)

    def load(self, scheduled: ScheduledKernel, code: bytes) -> Any:
        assert isinstance(scheduled, CudaKernel)
        with self.memory.driver:
            return self.memory.driver.load(code, scheduled.shared_bytes)

    def assembly(self, scheduled: ScheduledKernel) -> str:
        """Returns the kernel's PTX."""
        return self._toolchain.assembly(scheduled.source)

    def prepare(self, commands: CommandList) -> Callable[[ShapeEnv], Runner]:
        return functools.partial(CudaExecution, self.memory, self._machine.has_pdl, commands)


def _emit(kernel: Kernel, target: Target) -> tuple[str, CudaEmitter]:
    """Returns the name and the emitter of the first schedule that accepts `kernel`."""
    match kernel.pattern, kernel.tiles:
        case _, gemm.GemmTiles() as tiles:
            return "contraction", gemm.schedule(kernel, tiles, target)
        case BackToBackGemm() as pattern, FlashConfig() as config:
            return "attention", flash.schedule(kernel, pattern, config, target)
    if kernel.sorts:
        return "ordered", counting_sort.schedule(kernel) or sort.schedule(kernel)
    special = (
        atomic.schedule(kernel, target)
        or scatter.schedule(kernel, target)
        or depthwise.schedule(kernel, target)
    )
    return schedule_name(kernel), special or loop_nest.schedule(kernel, target)
