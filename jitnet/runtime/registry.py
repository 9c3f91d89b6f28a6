"""The registry of devices."""

from __future__ import annotations

from jitnet.backends.cpu.backend import CpuBackend
from jitnet.backends.cpu.targets import ARCHITECTURES
from jitnet.backends.protocol import Backend
from jitnet.backends.reference import ReferenceBackend
from jitnet.errors import DeviceError

_BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "reference": ReferenceBackend()}
_REQUIRED = ["target", *(name for name in vars(Backend) if not name.startswith("_"))]


def devices() -> list[str]:
    """The names of the devices that can be used."""
    return list(_BACKENDS)


def backend_of(device: str) -> Backend:
    """The backend of a device."""
    try:
        return _BACKENDS[device]
    except (KeyError, TypeError):
        raise DeviceError(f"no device {device!r}; there are {', '.join(_BACKENDS)}") from None


def register_backend(name: str, backend: Backend) -> None:
    """Makes `backend` the device `name`. Provisional: the protocol may change between releases."""
    if name in _BACKENDS:
        raise DeviceError(f"there is already a device named {name!r}")
    if lacking := [member for member in _REQUIRED if not hasattr(backend, member)]:
        raise DeviceError(f"the backend for {name!r} lacks {', '.join(lacking)}")
    _BACKENDS[name] = backend


def synchronize() -> None:
    """Waits until every device has finished its work."""
    for backend in _BACKENDS.values():
        backend.synchronize()


def backend_for_architecture(arch: str) -> Backend:
    """A backend that writes kernels for `arch`, whether or not this machine can run them."""
    if arch not in ARCHITECTURES:
        raise DeviceError(f"no architecture {arch!r}; there are {', '.join(ARCHITECTURES)}")
    return CpuBackend(ARCHITECTURES[arch])
