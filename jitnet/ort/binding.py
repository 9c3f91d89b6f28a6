"""`IOBinding`: the inputs and outputs of a run, each tied to a device or to a buffer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ArgumentError
from jitnet.ort.errors import misuse
from jitnet.ort.providers import device_name
from jitnet.ort.values import ElementType, OrtValue, at_address
from jitnet.runtime.devices import backend_of


class _Session(Protocol):
    @property
    def _input_names(self) -> Collection[str]: ...


@dataclass
class _Output:
    """Where an output goes."""

    device: str
    value: OrtValue
    is_given: bool = False
    """Whether the buffer is the caller's, so that the result must fit it."""
    is_seen: bool = False
    """Whether the caller has been given `value`, and so expects to find the next result in it."""

    def fits(self, result: OrtValue) -> bool:
        if not (result.is_tensor() and self.value.is_tensor()):
            return False
        old, new = self.value._storage, result._storage
        return (old.dtype, old.shape) == (new.dtype, new.shape) and old.dtype.kind not in "Oc"


class IOBinding:
    """Inputs and outputs for `InferenceSession.run_with_iobinding`. Each run reads them anew."""

    def __init__(self, session: _Session) -> None:
        self._known = session._input_names
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, _Output] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Binds an input to an array."""
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds an input to row-major memory, which the caller must keep alive."""
        device = device_name(device_type, device_id)
        self.bind_ortvalue_input(name, at_address(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an input to a value."""
        if name not in self._known:
            listed = ", ".join(map(repr, self._known)) or "none"
            raise misuse(f"the model has no input {name!r}; its inputs are {listed}")
        self._inputs[name] = _checked(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to a device, or to row-major memory that the caller keeps alive."""
        device = device_name(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = _Output(device, OrtValue(None))
        elif element_type is None or shape is None:
            raise ArgumentError(f"the buffer for {name!r} needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, at_address(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an output to a value, which each run overwrites."""
        storage = _checked(name, ortvalue)._storage
        if isinstance(storage, np.ndarray) and not storage.flags.writeable:
            raise misuse(f"the buffer for {name!r} is read-only")
        self._outputs[name] = _Output(ortvalue._device, ortvalue, is_given=True)

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order of their binding. A run of the same shapes overwrites them."""
        for output in self._outputs.values():
            output.is_seen = True
        return [output.value for output in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the outputs, as arrays."""
        return [output.value._fetch() for output in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        """Unbinds all inputs."""
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        """Unbinds all outputs."""
        self._outputs = {}

    def synchronize_inputs(self) -> None:
        """Waits for the devices that hold the inputs."""
        for device in {value._device for value in self._inputs.values()}:
            backend_of(device).synchronize()

    def synchronize_outputs(self) -> None:
        """Waits for the devices that hold the outputs."""
        for device in {output.device for output in self._outputs.values()}:
            backend_of(device).synchronize()

    def _run(self, run: Callable[[list[str], Mapping[str, OrtValue]], list[OrtValue]]) -> None:
        """Delivers results only once all are computed, so an input's buffer may be an output's."""
        if not self._outputs:
            raise misuse("no output is bound")
        results = dict(zip(self._outputs, run(list(self._outputs), self._inputs), strict=True))
        for name, output in self._outputs.items():
            if output.is_given and not output.fits(results[name]):
                raise misuse(
                    f"the output {name!r} is {_described(results[name])}, "
                    f"but its buffer is {_described(output.value)}"
                )
        for name, output in self._outputs.items():
            if output.is_given or (output.is_seen and output.fits(results[name])):
                output.value.update_inplace(results[name])
            else:
                output.value, output.is_seen = results[name]._on(output.device), False


def _checked(name: str, value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise misuse(f"{name!r} must be bound to an OrtValue, not {type(value).__name__}")
    return value


def _described(value: OrtValue) -> str:
    return f"{value.data_type()} of shape {value.shape()}" if value.is_tensor() else "no tensor"
