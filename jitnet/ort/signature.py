"""A session's inputs and outputs, and the checks that onnxruntime makes of a call against them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jitnet.errors import DTypeError, InputError, JitnetError
from jitnet.graph.ir.interface import Declaration, Declarations, Shape, TensorInfo
from jitnet.ort.errors import InvalidArgument, translated
from jitnet.ort.values import OrtValue
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.backends.cuda.runtime import arrays
    from jitnet.eager import tensors
    from jitnet.eager.interop import importing
    from jitnet.graph.execution import validation
    from jitnet.graph.io import declarations
else:
    arrays = LazyModule("jitnet.backends.cuda.runtime.arrays")
    importing = LazyModule("jitnet.eager.interop.importing")
    tensors = LazyModule("jitnet.eager.tensors")
    validation = LazyModule("jitnet.graph.execution.validation")
    declarations = LazyModule("jitnet.graph.io.declarations")


class NodeArg:
    """An input or an output, with its `name`, its `type`, such as "tensor(float)", and `shape`."""

    def __init__(self, declared: Declaration, shape: Callable[[], Shape] | None = None) -> None:
        self.name, self.type = declared.info.name, declared.type
        self._shape = shape or declared.shape.copy

    @property
    def shape(self) -> Shape:
        """For each axis: its size, its name, or None."""
        return list(self._shape())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class Signature:
    """The names, types and shapes that a model takes and gives."""

    def __init__(self, declared: Declarations, proto: Callable[[], Any]) -> None:
        """`proto` gives the ModelProto."""
        self.declared, self._proto = declared, proto
        self.inputs = {info.name: info for info in declared.feedable}
        self.outputs = [x.info.name for x in declared.outputs]
        self._fetchable = frozenset(self.outputs)
        self._required = frozenset(x.info.name for x in declared.inputs if not x.info.optional)
        self._plain = {x.info.name: x.info.dtype for x in declared.inputs if not x.info.sequence}
        """The types of the inputs that need no more checks here if they are arrays of them."""

    @cached_property
    def _output_shapes(self) -> dict[str, Shape]:
        return declarations.output_shapes(self._proto())

    def output(self, declared: Declaration) -> NodeArg:
        """An output. Shapes are inferred when one is first read, which few programs do."""
        return NodeArg(declared, lambda: self._output_shapes[declared.info.name])

    def require_inputs(self, names: Collection[str]) -> None:
        """Raises a ValueError for missing inputs, as onnxruntime does."""
        if not self._required.issubset(names):
            missing = [name for name in self.inputs if name in self._required and name not in names]
            noun = "inputs" if len(missing) > 1 else "input"
            raise InputError(f"missing {noun} {', '.join(map(repr, missing))}")

    def fetches(self, names: Sequence[str] | None) -> Sequence[str]:
        """The checked names of the outputs to compute."""
        if names is None or not len(names):
            return self.outputs
        if isinstance(names, str):
            raise DTypeError(f"the outputs must be a list of names, not the string {names!r}")
        if not self._fetchable.issuperset(names):
            unknown = next(name for name in names if name not in self._fetchable)
            listed = ", ".join(map(repr, self.outputs))
            message = f"the model has no tensor {unknown!r} among its outputs, which are {listed}"
            raise translated(InputError(message))
        return names

    def feeds(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`given` as a model takes it, with names and types checked."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise DTypeError(f"the inputs must be a dict by name, not a {type(given).__name__}")
        self.require_inputs(given)
        plain = self._plain
        for name, value in given.items():
            if type(value) is not np.ndarray or value.dtype is not plain.get(name):
                break
        else:
            return given
        try:
            validation.check_names(given, self.inputs)
            return {name: _converted(self.inputs[name], value) for name, value in given.items()}
        except JitnetError as error:
            raise translated(error, InvalidArgument) from None

    def blame(self, feeds: Mapping[str, Any]) -> None:
        """After a failed run: raises InvalidArgument if a shape differs from its declaration."""
        try:
            validation.check_shapes([self.inputs[name] for name in feeds], feeds.values())
        except JitnetError as error:
            raise translated(error, InvalidArgument) from None


def _converted(info: TensorInfo, value: Any) -> Any:
    """Lists and numbers take the declared type. An array must have it already."""
    if isinstance(value, OrtValue):
        value = value._feed()
    elif not isinstance(value, tensors.Tensor) and arrays.is_on_gpu(value):
        value = importing.from_dlpack(value)
    if info.sequence and isinstance(value, list | tuple):
        return [_converted(TensorInfo(info.name, info.dtype), item) for item in value]
    dtype = getattr(value, "dtype", None)
    is_number = info.dtype is not None and not info.dtype.hasobject
    if is_number and isinstance(dtype, np.dtype) and dtype.newbyteorder("=") != info.dtype:
        raise DTypeError(f"the input {info.name!r} must be {info.dtype}, but it is {dtype}")
    if dtype is None or info.sequence or isinstance(value, np.generic):
        value = validation.to_array(info, value)
    validation.check_shapes([info], [value])
    return value
