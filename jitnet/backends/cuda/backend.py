"""The backend protocol for NVIDIA GPUs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.backends.cuda.runtime import packages
from jitnet.backends.cuda.runtime.arrays import DeviceArray
from jitnet.backends.cuda.runtime.driver import Driver
from jitnet.backends.cuda.runtime.execution import CudaExecution, Geometry
from jitnet.backends.cuda.runtime.memory import DeviceMemory
from jitnet.backends.cuda.targets import ARCHITECTURES, Target
from jitnet.backends.host import plain
from jitnet.backends.protocol import CommandList, KernelSpec, Runner, ScheduledKernel, SizeOf, Sizes
from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.errors import DeviceError
from jitnet.utils.identity import IdentityKey
from jitnet.utils.lazy import LazyModule
from jitnet.utils.memory import drop_pages

if TYPE_CHECKING:
    from jitnet.backends import compilation
    from jitnet.backends.cuda import cost_model as costs
    from jitnet.backends.cuda import scheduling
    from jitnet.compiler.ir.kernel import Kernel
else:
    compilation = LazyModule("jitnet.backends.compilation")
    costs = LazyModule("jitnet.backends.cuda.cost_model")
    scheduling = LazyModule("jitnet.backends.cuda.scheduling")


class CudaBackend:
    """Generates kernels for one compute capability. If made by `on`, it also runs them."""

    runtime_library: Sequence[ScheduledKernel] = ()
    memory: DeviceMemory

    def __init__(self, machine: Target) -> None:
        self._machine, self.target = machine, f"cuda:sm_{machine.capability}"
        self._constants = weakref.WeakValueDictionary[IdentityKey, DeviceArray]()

    @functools.cached_property
    def cost_model(self) -> costs.CudaCostModel:
        return costs.CudaCostModel(self._machine)

    @functools.cached_property
    def plan_targets(self) -> Sequence[str]:
        """A card also runs the plans for a typical one, whose SM count only tunes them."""
        own, typical = self._machine, Target.typical(self._machine.capability)
        fits = own.runs_on is None and typical.shared_bytes <= own.shared_bytes
        return list(map(repr, dict.fromkeys([own, typical] if fits else [own])))

    @functools.cached_property
    def _toolchain(self) -> compilation.Toolchain:
        module = "jitnet.backends.cuda.llvm.toolchain"
        return compilation.Toolchain(module, self._machine, packages.fingerprint())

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
        return scheduling.schedule(kernel, self._machine, self._toolchain)

    def describe(self, kernel: ScheduledKernel, size: SizeOf) -> KernelSpec:
        return scheduling.describe(kernel, size)

    def warm_up(self, kernels: Sequence[ScheduledKernel]) -> None:
        self._toolchain.warm_up(kernels)

    def submit(self, kernels: Iterable[ScheduledKernel]) -> None:
        self._toolchain.submit(kernels)

    def compile(
        self, kernels: Sequence[ScheduledKernel]
    ) -> Iterator[tuple[ScheduledKernel, bytes]]:
        """Yields the cubin of each kernel."""
        return self._toolchain.compile(kernels)

    def load(self, kernel: KernelSpec, code: bytes) -> Any:
        with self.memory.driver:
            return self.memory.driver.load(code, Geometry._make(kernel.geometry).shared_bytes)

    def assembly(self, scheduled: ScheduledKernel) -> str:
        """Returns the kernel's PTX."""
        return self._toolchain.assembly(scheduled.source)

    def prepare(self, commands: CommandList) -> Callable[[Sizes], Runner]:
        return functools.partial(CudaExecution, self.memory, self._machine.has_pdl, commands)
