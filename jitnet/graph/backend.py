"""jitnet as an `onnx.backend` module, for `onnx.backend.test` and other tools that take one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper
from onnx.backend import base

from jitnet.errors import DeviceError, InputError, UnsupportedError
from jitnet.graph.execution.validation import check_names
from jitnet.graph.ir.graph import quoted_names
from jitnet.graph.loading import load
from jitnet.graph.model import Model
from jitnet.runtime.devices import backend_of

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._feedable = dict.fromkeys([*(x.name for x in model.inputs), *model.graph.constants])
        self._names = [info.name for info in model.outputs]
        self._outputs = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Returns the outputs as a named tuple. `inputs` is a list, a dict, or the only input."""
        results = self.model.run(self._named(inputs), **kwargs)
        return self._outputs(*(results[name] for name in self._names))

    def _named(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            check_names(inputs, self._feedable)
            return inputs
        given, wanted = inputs if isinstance(inputs, list | tuple) else [inputs], self.model.inputs
        if len(given) > len(wanted):
            names = quoted_names(wanted)
            raise InputError(f"the model's inputs are {names}, but {len(given)} came")
        return {info.name: value for info, value in zip(wanted, given, strict=False)}


def prepare(model: onnx.ModelProto, device: str = "CPU", **settings: Any) -> PreparedModel:
    """Loads `model` for "CPU", "CUDA" or any device of jitnet's. `settings` are those of `load`."""
    for tolerance in ("rtol", "atol"):  # onnx's test runner passes its own settings along
        settings.pop(tolerance, None)
    return PreparedModel(load(model, _device_name(device), **settings))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **settings: Any
) -> tuple[Any, ...]:
    """Loads `model` and runs it once."""
    return prepare(model, device, **settings).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **settings: Any,
) -> tuple[Any, ...]:
    """Runs one node, by default at the newest opset. `outputs_info` is not needed."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise InputError(f"the node's inputs are {names}, but {len(inputs)} came")
        inputs = dict(zip(names, inputs, strict=True))
    fed = [_declared(name, value) for name, value in inputs.items()]
    fetched = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid(node.domain, opset_version or _newest_opset(node.domain))
    graph = helper.make_graph([node], "node", fed, fetched)
    model = helper.make_model(graph, opset_imports=[opset])
    return run_model(model, inputs, device, **settings)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **settings: Any) -> bool:
    """Whether `device` is available, and all that `model` uses is implemented."""
    try:
        prepare(model, device, **settings)
    except (UnsupportedError, DeviceError):
        return False
    return True


def supports_device(device: str) -> bool:
    """Whether `device` can be used on this machine."""
    try:
        backend_of(_device_name(device))
    except DeviceError:
        return False
    return True


def _device_name(device: str) -> str:
    """onnx writes "CUDA:1" for jitnet's "cuda:1", and may number the only CPU."""
    return device.lower().removesuffix(":0") if device.isupper() else device


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    """Declares an input of any type; only a sequence must be declared as such."""
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, onnx.TensorProto.UNDEFINED, None)
    return helper.make_empty_tensor_value_info(name)


def _newest_opset(domain: str) -> int:
    schemas = onnx.defs.get_all_schemas()
    return max((schema.since_version for schema in schemas if schema.domain == domain), default=1)
