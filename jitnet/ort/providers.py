"""Execution providers and device names, and the jitnet devices that they stand for."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jitnet.errors import ArgumentError, DeviceError
from jitnet.ort.errors import misuse, translated
from jitnet.runtime.devices import backend_of, devices, gpu_name

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]
ProviderOptions: TypeAlias = dict[str, dict[str, str]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "gpu": 1}


def get_all_providers() -> list[str]:
    """The providers that jitnet has, the fastest first."""
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """The providers that this machine has, the fastest first."""
    return [CUDA, CPU] if "cuda" in devices() else [CPU]


def get_device() -> str:
    """Returns "GPU" if there is one, and otherwise "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def choose(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[str, dict[str, str]]:
    """The device and the options of the first available provider. Warns of each one before it."""
    if isinstance(providers, str) or (options and len(options) != len(providers or ())):
        raise ArgumentError("providers must be a list, and provider_options as long as it is")
    for position, provider in enumerate(providers or ()):
        given = options[position] if options else {}
        match provider, given:
            case (str(name), Mapping() as settings) | ((str(name), Mapping() as settings), _):
                pass
            case _:
                raise ArgumentError(
                    f"a provider is a name with a dict of options, not {provider!r} with {given!r}"
                )
        if name == CPU:
            break
        if name in (available := get_available_providers()):
            texts = {str(k): str(int(v) if type(v) is bool else v) for k, v in settings.items()}
            return device_name("cuda", int(settings.get("device_id", 0))), texts
        warnings.warn(f"{name} is not among the available providers, {available}", stacklevel=3)
    return "cpu", {}


def in_use(device: str, options: Mapping[str, str]) -> ProviderOptions:
    """The provider of `device` and its fallback, each with its options."""
    if not device.startswith("cuda"):
        return {CPU: {}}
    return {CUDA: {**options, "device_id": device.partition(":")[2] or "0"}, CPU: {}}


def device_name(kind: str, ordinal: int) -> str:
    """jitnet's name for a device, which must exist."""
    try:
        backend_of(name := gpu_name(ordinal) if _device_type(kind) else "cpu")
    except DeviceError as error:
        raise translated(error, RuntimeError) from None
    return name


def _device_type(kind: str) -> int:
    if (number := _DEVICE_TYPES.get(kind.lower())) is None:
        raise misuse(f"a device's type is 'cpu' or 'cuda', not {kind!r}")
    return number


@dataclass(frozen=True)
class OrtDevice:
    """A device's type and number."""

    _type: int
    _ordinal: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """The device `device_id` of the type "cpu" or "cuda"."""
        return OrtDevice(_device_type(ort_device_name), device_id)

    def device_type(self) -> int:
        """0 for the CPU, and 1 for a GPU."""
        return self._type

    def device_id(self) -> int:
        """Its number among the devices of its type."""
        return self._ordinal
