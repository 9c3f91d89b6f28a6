"""`TensorBase`: a tensor without its operations. It holds device storage or a traced value."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import Array, DType, as_dtype, is_float, is_integer
from jitnet.compiler.ir.graph import Input
from jitnet.eager.autograd.tape import RECORDING, Edge, TapeNode
from jitnet.eager.interop import exporting
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.lang.complexes import as_complex
from jitnet.lang.functions import stop_gradient
from jitnet.lang.tracing import ACTIVE, current, depend_on, trace_error
from jitnet.lang.values import Value, as_constant, node_of
from jitnet.runtime.devices import backend_of, canonical_device
from jitnet.runtime.memory_stats import USAGE
from jitnet.utils import pytree

OPERAND = object()
"""Marks a leaf of `Trace.leaves` that is an operand, and so differs between calls."""


class RetraceWithVariables(BaseException):
    """A jitted function uses an operand as a Variable, so it must capture that Variable."""


class RetraceOnDevice(BaseException):
    """A function that was given no tensors reads some on `device`, and must be traced for that."""

    def __init__(self, device: str) -> None:
        self.device = device


def stopped(value: Value) -> Value:
    """`value`, with no gradient flowing back through it."""
    return stop_gradient(value) if is_float(value.dtype) else value


class _Disposed:
    """Replaces a disposed tensor's storage, and refuses every use."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ArgumentError("this tensor has been disposed of")


class Composite(pytree.CustomNode):
    """A sparse tensor, as calls see it: it has parts, and its own rule for each built-in op."""

    __slots__ = ()

    @property
    def indices(self) -> Any:
        """The coordinates of each entry, along the second axis."""
        raise NotImplementedError

    def _override(self, op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The result of the built-in `op`, whose arguments hold this tensor."""
        raise NotImplementedError


def composite_among(args: Iterable[Any]) -> Composite | None:
    """The first composite among `args`, or in a list that is one of them."""
    for x in args:
        for item in x if type(x) is list else (x,):
            if isinstance(item, Composite):
                return item
    return None


class TensorBase:
    """An immutable array on a device."""

    __slots__ = (
        "__weakref__",
        "_bytes",
        "_data",
        "_edge",
        "_loans",
        "_pattern",
        "_shared",
        "_tracked",
        "device",
    )

    _pattern: Any
    """A sparse tensor's pattern. A tensor of indices keeps the last one that was built from it."""

    _concrete: ClassVar[type[Any]]
    """`Tensor`. It imports the ops that return it, so it registers itself here."""

    def __init_subclass__(cls) -> None:
        if not hasattr(TensorBase, "_concrete"):
            TensorBase._concrete = cls

    def __init__(self, data: Storage | Value, device: str, shared: bool = False) -> None:
        self._data: Any = data
        self.device, self._shared = device, shared
        self._edge: Edge | None = None
        self._tracked = False
        self._bytes: int | None = getattr(data, "nbytes", None)
        if self._bytes is not None:
            USAGE.add(self._bytes)

    def __del__(self) -> None:
        if (size := getattr(self, "_bytes", None)) is not None:
            USAGE.remove(size)

    @classmethod
    def _of_array(cls, array: Array, device: str, shared: bool = False) -> Self:
        """A tensor that takes over `array`; if `shared`, someone else may still write to it."""
        if array.dtype.kind == "c":
            parts = (cls._concrete._of_array(x.copy(), device) for x in (array.real, array.imag))
            return as_complex(*parts)  # type: ignore[no-any-return]
        as_dtype(array.dtype)
        return cls(backend_of(device).write(array), canonical_device(device), shared)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        shape: tuple[int, ...] = self._data.shape
        return shape

    @property
    def dtype(self) -> DType:
        """The element type."""
        dtype: DType = self._data.dtype
        return dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._data.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._data.shape)

    def _storage(self) -> Storage:
        if type(self._data) is Value:
            raise trace_error(
                "a tensor under @jn.jit has no contents while it is traced: return it, and use "
                "jn.where instead of `if`"
            )
        self._data.dtype  # noqa: B018 (a disposed tensor raises here)
        return self._data

    def _host(self) -> Array:
        if self._shared and ACTIVE.get() is not None:
            raise trace_error("a shared tensor may change between calls, so a trace cannot read it")
        depend_on(self)
        return backend_of(self.device).read(self._storage())

    def _on(self, backend: Backend) -> Storage:
        own = backend_of(self.device)
        return self._storage() if own is backend else backend.write(own.read(self._storage()))

    def _traced(self) -> Value:
        """This tensor in the trace. One from outside is an input, if a call can find it again."""
        trace = current()
        self._claim_device()
        if type(self._data) is Value:
            value = self._data
        elif self._shared or self._tracked:
            value = Value(trace.capture(self, self.shape, self.dtype))
            if self._tracked and RECORDING.get():
                trace.leaves[node_of(value)] = self
        elif trace.outside is not None and trace.outside.is_tracked(self):
            node = trace.capture(self, self.shape, self.dtype)
            trace.known.constants[node] = lambda: node_of(as_constant(self._host()))
            return Value(node)
        else:
            if id(self) not in trace.captured:
                trace.captured[id(self)] = self, node_of(as_constant(self._host()))
            return Value(trace.captured[id(self)][1])
        return stopped(value) if trace.leaves and not RECORDING.get() else value

    def _claim_device(self) -> None:
        """Require the trace to run on this tensor's device. Untracked CPU data is copied."""
        trace = current()
        if type(self._data) is not Value and (
            self._tracked or self.device not in ("cpu", trace.device)
        ):
            trace.source_devices.add(self.device)

    def _reshaped(self, shape: tuple[int, ...]) -> Any:
        """A view with `shape`, which needs no kernel; None if it is shared, recorded or traced."""
        if self._shared or (self._tracked and RECORDING.get()) or ACTIVE.get() is not None:
            return None
        return self._concrete(self._storage().reshape(shape), self.device)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients can flow back through it to a Variable."""
        if type(self._data) is Value:
            return current().needs_gradient([node_of(self._data)])
        return self._tracked

    def detach(self) -> Any:
        """The same elements, with no history. Memory that another library can write is copied."""
        if ACTIVE.get() is not None:
            return self._concrete(stopped(self._traced()), self.device)
        storage = self._storage()
        return self._concrete(storage.copy() if self._shared else storage, self.device)

    def _link(self, node: TapeNode, number: int = 0) -> Self:
        """Put this tensor on the tape, as the output `number` of `node`."""
        self._edge, self._tracked = Edge(node, number), True
        return self

    def _may_be_variable(self) -> bool:
        """Whether it is an input of a trace, for which the caller may have passed a Variable."""
        return type(self._data) is Value and isinstance(node_of(self._data), Input)

    def _retrace_if_variable(self) -> None:
        """An operand may be a Variable, and so may the result of an earlier `operand += x`."""
        if self._may_be_variable() or (type(self._data) is Value and current().as_variables):
            raise RetraceWithVariables

    def _refuse_as_variable(self, use: str) -> NoReturn:
        self._retrace_if_variable()
        raise AttributeError(f"only a jn.Variable has {use}, and this is a plain tensor")

    def numpy(self) -> Array:
        """A copy of the elements."""
        return self._host().copy()

    async def numpy_async(self) -> Array:
        """`numpy`, on another thread, so that the event loop never waits for a device."""
        import asyncio  # slow to import, and whoever awaits this has it already

        return await asyncio.to_thread(self.numpy)

    def dispose(self) -> None:
        """Lets go of the memory now, whoever still holds the tensor. It cannot be used again."""
        if self._bytes is not None:
            USAGE.remove(self._bytes)
            self._data, self._bytes, self._edge = _Disposed(), None, None

    def item(self) -> Any:
        """The only element, as a Python number."""
        array = self._host()
        if array.size != 1:
            raise ShapeError(f"only a tensor of one element is a number; this is {self.shape}")
        return array.item()

    def to(self, device: str) -> Any:
        """The tensor on `device`. Gradients flow back across the move."""
        if canonical_device(device) == self.device:
            return self
        array = self.numpy() if self._shared else self._host()
        moved = self._concrete._of_array(array, device)
        if self._tracked and RECORDING.get():
            moved._link(TapeNode(lambda seeds: [seeds[0]], [self._edge or self], self.device))
        return moved

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """The elements; read-only, unless they are a copy."""
        view = self._host().view()
        view.flags.writeable = False
        return np.array(view, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return exporting.capsule(self, **options)

    def __dlpack_device__(self) -> Any:
        return self._storage().__dlpack_device__()

    @property
    def __cuda_array_interface__(self) -> Any:
        return exporting.cuda_array_interface(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of_array, (self.numpy(), self.device)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if not is_integer(self.dtype):
            raise DTypeError(f"only an integer tensor is an index; this is {self.dtype}")
        return operator.index(self.item())

    def __repr__(self) -> str:
        if type(self._data) is _Disposed:
            return "<disposed tensor>"
        if type(self._data) is Value:
            return f"<traced {self.dtype} tensor of shape {self.shape}>"
        return self._listing()

    def _listing(self) -> str:
        elements = np.array2string(self._host(), separator=", ", prefix="tensor(")
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return f"tensor({elements}, dtype={self.dtype}{device})"
