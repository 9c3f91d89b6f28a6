"""The device registry, which maps names such as "cuda:1" to backends."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from jitnet.backends.cpu import targets as processors
from jitnet.backends.cpu.backend import CpuBackend
from jitnet.backends.cuda import targets as gpus
from jitnet.backends.protocol import Backend
from jitnet.errors import DeviceError
from jitnet.runtime import fingerprints
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.backends import oracle, reference
    from jitnet.backends.cuda import backend as cuda
    from jitnet.backends.cuda.runtime import driver
else:
    reference = LazyModule("jitnet.backends.reference")
    oracle = LazyModule("jitnet.backends.oracle")
    cuda = LazyModule("jitnet.backends.cuda.backend")
    driver = LazyModule("jitnet.backends.cuda.runtime.driver")

_BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(fingerprints.processor)}
_INTERPRETERS: dict[str, Callable[[], Backend]] = {
    "reference": lambda: reference.ReferenceBackend(),
    "oracle": lambda: oracle.OracleBackend(),
}
_REQUIRED = [name for name in vars(Backend) if not name.startswith("_")]
Name = TypeVar("Name", str, str | None)
_OPENING = threading.Lock()


def gpu_name(ordinal: int) -> str:
    """The name of a GPU. The first is plain "cuda"."""
    return f"cuda:{ordinal}" if ordinal else "cuda"


def canonical_device(device: Name) -> Name | str:
    """The canonical name of `device`: "cuda:0" becomes "cuda"."""
    return "cuda" if device == "cuda:0" else device


def devices() -> list[str]:
    """The names of the devices that can be used. The oracle is only for checks."""
    names = dict.fromkeys(["cpu", "reference", *(name for name in _BACKENDS if name != "oracle")])
    with contextlib.suppress(DeviceError):
        names |= dict.fromkeys(map(gpu_name, range(driver.count())))
    return list(names)


def backend_of(device: str) -> Backend:
    """The backend of a device. A GPU is opened when it is first named."""
    try:
        return _BACKENDS[device]
    except (KeyError, TypeError):
        if isinstance(device, str) and device in _INTERPRETERS:
            return _BACKENDS.setdefault(device, _INTERPRETERS[device]())
        gpu = isinstance(device, str) and re.fullmatch(r"cuda(?::(0|[1-9]\d*))?", device)
    if not gpu or (ordinal := int(gpu[1] or 0)) >= driver.count():
        raise DeviceError(f"no device {device!r}; there are {', '.join(devices())}")
    with _OPENING:
        if (name := gpu_name(ordinal)) not in _BACKENDS:
            _BACKENDS[name] = cuda.CudaBackend.on(driver.Driver(ordinal))
        return _BACKENDS[name]


def register_backend(name: str, backend: Backend) -> None:
    """Makes `backend` the device `name`. Provisional: the protocol may change between releases."""
    if name in _BACKENDS or name in _INTERPRETERS:
        raise DeviceError(f"there is already a device named {name!r}")
    if lacking := [member for member in _REQUIRED if not hasattr(backend, member)]:
        raise DeviceError(f"the backend for {name!r} lacks {', '.join(lacking)}")
    _BACKENDS[name] = backend


def synchronize() -> None:
    """Waits until every device has finished its work."""
    for backend in list(_BACKENDS.values()):
        backend.synchronize()


def backend_for_architecture(arch: str) -> Backend:
    """A backend that generates kernels for `arch`, whether or not this machine can run them."""
    if arch in gpus.ARCHITECTURES:
        return cuda.CudaBackend(gpus.ARCHITECTURES[arch])
    if arch in processors.ARCHITECTURES:
        return CpuBackend(processors.ARCHITECTURES[arch])
    known = ", ".join([*processors.ARCHITECTURES, *gpus.ARCHITECTURES])
    raise DeviceError(f"no architecture {arch!r}; there are {known}")
