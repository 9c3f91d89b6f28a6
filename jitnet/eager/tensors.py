"""The tensor that users hold: operators, indexing, and numpy's methods."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.backends.cuda.runtime.arrays import is_on_gpu
from jitnet.eager.autograd.backward import backward
from jitnet.eager.base import TensorBase
from jitnet.eager.indexing import is_element, subscript
from jitnet.eager.interop.importing import from_dlpack
from jitnet.eager.ops import arrays, elementwise, nn
from jitnet.eager.ops.convert import TENSOR_LIKE_TYPES, as_operand
from jitnet.eager.ops.elementwise import OPERATORS
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.lang.host_arrays import array_of
from jitnet.lang.operators import Operators
from jitnet.lang.tracing import current
from jitnet.lang.values import node_of
from jitnet.utils import pytree


def _augmented(operate: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    return lambda self, other: self._augment(operate, other)


class Tensor(TensorBase, Operators):
    """An array of numbers on a device. It never changes: each operation gives a new one.

    `jn.tensor` makes one. The constructor is not public.
    """

    __slots__ = ()

    _sharing = staticmethod(from_dlpack)

    def backward(self, grad: Any = None, *, retain_graph: bool = False) -> None:
        """Adds this tensor's gradient to `.grad` of every Variable that it depends on.

        `grad` weighs its elements, and may be left out for a single number. The record of the
        calls is freed, unless `retain_graph` is set.
        """
        backward(self, grad, retain_graph)

    @property
    def grad(self) -> Any:
        """Only a Variable has one."""
        self._refuse_as_variable("a .grad")

    @grad.setter
    def grad(self, value: Any) -> None:
        self._refuse_as_variable("a .grad")

    def assign(self, value: Any) -> Self:
        """Only a Variable can be changed."""
        self._refuse_as_variable("assign()")

    def _augment(self, operate: Callable[[Any, Any], Any], other: Any) -> Any:
        """The result of `x += other` and the like: a new tensor, to which Python rebinds `x`."""
        if self._may_be_variable():
            current().as_variables.add(node_of(self._data))
        return operate(self, other)

    __iadd__, __isub__ = _augmented(operator.add), _augmented(operator.sub)
    __imul__, __itruediv__ = _augmented(operator.mul), _augmented(operator.truediv)
    __ifloordiv__, __imod__ = _augmented(operator.floordiv), _augmented(operator.mod)
    __ipow__, __imatmul__ = _augmented(operator.pow), _augmented(operator.matmul)
    __ilshift__, __irshift__ = _augmented(operator.lshift), _augmented(operator.rshift)
    __iand__, __ior__ = _augmented(operator.and_), _augmented(operator.or_)
    __ixor__ = _augmented(operator.xor)

    def _operate(self, op: str, *operands: Any) -> Self:
        for x in operands:
            if type(x) not in _READY:
                return self._operate_on_any(op, operands)
        return OPERATORS[op](*operands)  # type: ignore[no-any-return]

    def _operate_on_any(self, op: str, operands: tuple[Any, ...]) -> Self:
        if not all(isinstance(x, _CONVERTIBLE) for x in operands):
            return NotImplemented  # type: ignore[no-any-return]
        return OPERATORS[op](*map(as_operand, operands))  # type: ignore[no-any-return]

    def __matmul__(self, other: Any) -> Any:
        return arrays.matmul(self, other) if isinstance(other, _CONVERTIBLE) else NotImplemented

    def __rmatmul__(self, other: Any) -> Any:
        return arrays.matmul(other, self) if isinstance(other, _CONVERTIBLE) else NotImplemented

    def _foreign_ufunc(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and not options:
            return arrays.matmul(*operands)
        return _in_numpy(getattr(ufunc, method), operands, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, keywords: Any
    ) -> Any:
        """numpy's own functions read a tensor as an array, and give arrays."""
        return _in_numpy(function, args, keywords)

    def __getitem__(self, key: Any) -> Any:
        return self._traced()[key] if is_element(key, self.ndim) else subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._retrace_if_variable()
        raise ArgumentError(
            "a tensor cannot be written to: make a new one with jn.where or jn.scatter, or use "
            "a jn.Variable"
        )

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(arrays.any(self == value))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    @property
    def T(self) -> Any:
        """The tensor with its axes reversed."""
        return arrays.transpose(self)

    @property
    def mT(self) -> Any:
        """The tensor with its last two axes exchanged."""
        if self.ndim < 2:
            raise ShapeError(f"mT needs at least two axes, but the shape is {self.shape}")
        return arrays.swapaxes(self, -2, -1)

    @property
    def real(self) -> Any:
        """The real part."""
        return self

    @property
    def imag(self) -> Any:
        """The imaginary part, which of a real tensor is zero."""
        return arrays.zeros_like(self)

    def conj(self) -> Any:
        """The complex conjugate."""
        return self

    @property
    def nbytes(self) -> int:
        """The number of bytes that the elements take."""
        return self.size * self.dtype.itemsize

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def reshape(self, *shape: Any) -> Any:
        """The same elements in another shape, given as one tuple or size by size."""
        return arrays.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        """The axes in another order, given as one tuple or one by one; reversed by default."""
        return arrays.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    astype, clip, round = elementwise.astype, elementwise.clip, elementwise.round
    abs, sqrt, tanh = elementwise.abs, elementwise.sqrt, elementwise.tanh
    exp, log = elementwise.exp, elementwise.log
    relu, sigmoid = nn.relu, nn.sigmoid
    softmax, log_softmax = nn.softmax, nn.log_softmax
    flatten, ravel, squeeze = arrays.flatten, arrays.ravel, arrays.squeeze
    swapaxes, repeat, diagonal = arrays.swapaxes, arrays.repeat, arrays.diagonal
    take, nonzero, argsort = arrays.take, arrays.nonzero, arrays.argsort
    sum, prod, cumsum, cumprod = arrays.sum, arrays.prod, arrays.cumsum, arrays.cumprod
    mean, var, std = arrays.mean, arrays.var, arrays.std
    max, min, argmax, argmin = arrays.max, arrays.min, arrays.argmax, arrays.argmin
    any, all = arrays.any, arrays.all


_READY = frozenset({Tensor, float, int, bool, np.ndarray})
_CONVERTIBLE = (*TENSOR_LIKE_TYPES, int, float, complex, np.generic, list, tuple, jl.Scalar)


def _in_numpy(function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
    if any(isinstance(x, TensorBase) for x in pytree.flatten(keywords.get("out"))[0]):
        raise ArgumentError("a tensor cannot be written to, so it cannot be numpy's `out`")
    args, keywords = pytree.map_leaves(
        lambda x: x.numpy() if isinstance(x, TensorBase) else x, (args, keywords)
    )
    return function(*args, **keywords)


def tensor(data: Any, dtype: DTypeLike | None = None, device: str = "cpu") -> Tensor:
    """A copy of `data`. Python floats become float32, and an array keeps its type."""
    if not isinstance(data, TensorBase) and is_on_gpu(data):
        data = from_dlpack(data)
    return Tensor._of_array(array_of(data, dtype), device)
