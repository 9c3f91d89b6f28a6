"""The complex tensor, which is two real ones, and the operations that are for complex numbers."""

from __future__ import annotations

from typing import Any, NoReturn

from jitnet.compiler.ir.dtypes import Array
from jitnet.eager.base import TensorBase
from jitnet.eager.indexing import is_element
from jitnet.eager.ops.convert import operation
from jitnet.eager.tensors import Tensor, tensor
from jitnet.errors import DTypeError, ShapeError
from jitnet.kernels import complexes, fourier
from jitnet.lang.complexes import PlanarComplex, as_complex
from jitnet.lang.values import Value

complex = operation(complexes.complex)
real = operation(complexes.real)
imag = operation(complexes.imag)
conj = operation(complexes.conj)
angle = operation(complexes.angle)

fft = operation(fourier.fft)
ifft = operation(fourier.ifft)
rfft = operation(fourier.rfft)
irfft = operation(fourier.irfft)


class ComplexTensor(PlanarComplex, Tensor):
    """A tensor of complex numbers. Calls, traces and the tape see only `real` and `imag`."""

    __slots__ = _guarded_fields = ("imag", "real")

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag, self.device = real, imag, real.device

    def __getattr__(self, name: str) -> NoReturn:
        """Reached when code reads a slot of a real tensor, which a complex one leaves empty."""
        if name in ("_data", "_edge", "_shared", "_tracked"):
            raise DTypeError(
                f"expected a real tensor, not {self.dtype}: use .real and .imag, and join the "
                "results with jn.complex"
            )
        raise AttributeError(f"a tensor has no attribute {name!r}")

    def __getitem__(self, key: Any) -> Any:
        if is_element(key, self.ndim):
            return as_complex(self.real[key], self.imag[key])
        return super().__getitem__(key)

    def _host(self) -> Array:
        array: Array = as_complex(self.real._host(), self.imag._host())
        return array

    def _may_be_variable(self) -> bool:
        return False

    def _reshaped(self, shape: tuple[int, ...]) -> Any:
        parts = [part._reshaped(shape) for part in (self.real, self.imag)]
        return None if any(part is None for part in parts) else ComplexTensor(*parts)

    @property
    def requires_grad(self) -> bool:
        return bool(self.real.requires_grad or self.imag.requires_grad)

    def backward(self, grad: Any = None, *, retain_graph: bool = False) -> None:
        """Backpropagate the real and imaginary parts of `grad` through those of this tensor."""
        if grad is None:
            raise DTypeError("backward() needs a real loss, or else a gradient for a complex one")
        weights = grad if isinstance(grad, TensorBase) else tensor(grad, self.dtype, self.device)
        if weights.shape != self.shape:
            raise ShapeError(f"the gradient has shape {weights.shape}, and its tensor {self.shape}")
        (self * conj(weights.detach())).real.sum().backward(retain_graph=retain_graph)

    def conj(self) -> Any:
        return conj(self)

    def detach(self) -> Any:
        return ComplexTensor(self.real.detach(), self.imag.detach())

    def to(self, device: str) -> Any:
        return ComplexTensor(self.real.to(device), self.imag.to(device))

    def dispose(self) -> None:
        self.real.dispose()
        self.imag.dispose()

    def __dlpack__(self, **options: Any) -> Any:
        """Export a copy, since the layout here is planar."""
        if options.get("copy") is False:
            raise BufferError("a complex tensor is exported as a copy; share .real and .imag")
        return self._host().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._host().__dlpack_device__()

    def __complex__(self) -> Any:
        return self.item()

    def __repr__(self) -> str:
        if type(self.real._data) is Value:
            return f"<traced {self.dtype} tensor of shape {self.shape}>"
        return repr(self.real) if self.real._bytes is None else self._listing()


as_complex.register(TensorBase, ComplexTensor)
