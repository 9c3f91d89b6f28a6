"""Initializers, with PyTorch's names. Each overwrites a Variable, and returns it."""

from __future__ import annotations

import math
from typing import Any

from jitnet.compiler.ir.dtypes import is_float
from jitnet.eager.autograd.tape import no_grad
from jitnet.eager.ops import arrays, sampling
from jitnet.eager.ops.convert import operation
from jitnet.eager.ops.elementwise import where
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels import initializers, random

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_",
    "normal_", "ones_", "orthogonal_", "sparse_", "trunc_normal_", "uniform_", "xavier_normal_",
    "xavier_uniform_", "zeros_",
]  # fmt: skip

_uniform = operation(random.uniform, "count")
_normal = operation(random.normal, "count")
_truncated_normal = operation(initializers.truncated_normal, "count")
_orthonormalized = operation(initializers.orthonormalized)
_dirac = operation(initializers.dirac)

_LINEAR = ["linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor by which to scale weights for an activation. `param` is leaky_relu's slope."""
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        if isinstance(slope, bool) or not isinstance(slope, int | float):
            raise ArgumentError(f"the negative slope must be a number, not {param!r}")
        return math.sqrt(2 / (1 + slope**2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ArgumentError(f"nonlinearity must be one of {known}, not {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _check(tensor: Any, least: int = 0, most: float = math.inf) -> None:
    """Raise unless `tensor` is a Variable with `least` to `most` axes."""
    is_operand = isinstance(tensor, Tensor) and tensor._may_be_variable()
    if not (isinstance(tensor, Variable) or is_operand):
        raise ArgumentError(
            f"an initializer writes to a whole Variable, not to a {type(tensor).__name__}; "
            "to set a part of one, assign to its subscript under jn.no_grad()"
        )
    if not least <= tensor.ndim <= most:
        ranks = least if least == most else f"{least} to {most}".replace("to inf", "or more")
        raise ShapeError(f"this initializer needs {ranks} axes, but the shape is {tensor.shape}")


def _draw(tensor: Variable, distribution: Any, *settings: float) -> Variable:
    _check(tensor)
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return tensor.assign(
        sampling.drawn(distribution, [shape], dtype, device, *map(float, settings))
    )


def constant_(tensor: Variable, val: float) -> Variable:
    """Fill with `val`."""
    _check(tensor)
    with no_grad():
        return tensor.assign(arrays.full_like(tensor, val))


def zeros_(tensor: Variable) -> Variable:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Variable) -> Variable:
    """Fill with ones."""
    return constant_(tensor, 1)


def eye_(tensor: Variable) -> Variable:
    """Make a matrix the identity, as far as its shape allows."""
    _check(tensor, 2, 2)
    return tensor.assign(arrays.eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


def dirac_(tensor: Variable, groups: int = 1) -> Variable:
    """Make a convolution's weight the identity, for as many channels of each group as it has."""
    _check(tensor, 3, 5)
    if groups < 1 or tensor.shape[0] % groups:
        raise ArgumentError(f"groups must divide axis 0 of the weight {tensor.shape}, not {groups}")
    return tensor.assign(_dirac(tensor.detach(), groups))


def uniform_(tensor: Variable, a: float = 0.0, b: float = 1.0) -> Variable:
    """Draw uniformly between `a` and `b`."""
    if not a <= b:
        raise ArgumentError(f"the bounds must have a <= b, but a is {a} and b is {b}")
    return _draw(tensor, _uniform, a, b)


def normal_(tensor: Variable, mean: float = 0.0, std: float = 1.0) -> Variable:
    """Draw from a normal distribution."""
    if not std >= 0:
        raise ArgumentError(f"std must be at least 0, not {std}")
    return _draw(tensor, _normal, mean, std)


def trunc_normal_(
    tensor: Variable, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Variable:
    """Draw from the part of a normal distribution that lies between the values `a` and `b`."""
    _check(tensor)
    if not is_float(tensor.dtype):
        raise DTypeError(f"random numbers are drawn as floats, not as {tensor.dtype}")
    if not (std > 0 and a <= b):
        raise ArgumentError(f"expected std > 0 and a <= b, but got std={std}, a={a} and b={b}")
    return _draw(tensor, _truncated_normal, mean, std, a, b)


def _fans(tensor: Variable) -> dict[str, int]:
    """The connections of an output and of an input, for a weight (outputs, inputs, *kernel)."""
    _check(tensor, 2)
    outputs, inputs, *kernel = tensor.shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def _xavier_std(tensor: Variable, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_fans(tensor).values()), 1))


def xavier_uniform_(tensor: Variable, gain: float = 1.0) -> Variable:
    """Draw uniformly, with the deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Variable, gain: float = 1.0) -> Variable:
    """Draw from a normal distribution with the deviation of `xavier_uniform_`."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain))


def _kaiming_std(tensor: Variable, a: float, mode: str, nonlinearity: str) -> float:
    if (fan := _fans(tensor).get(mode.lower())) is None:
        raise ArgumentError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def kaiming_uniform_(
    tensor: Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Variable:
    """Draw uniformly, with the deviation `calculate_gain(nonlinearity, a) / sqrt(fan)`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: Variable, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Variable:
    """Draw from a normal distribution with the deviation of `kaiming_uniform_`."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Variable, gain: float = 1) -> Variable:
    """Draw `gain` times a matrix with orthonormal rows, or columns if those are fewer.

    The axes after the first count as one.
    """
    _check(tensor, 2)
    if not is_float(tensor.dtype):
        raise DTypeError(f"an orthogonal matrix needs floats, not {tensor.dtype}")
    if tensor.size == 0:
        return tensor
    draws = sampling.randn(tensor.shape[0], math.prod(tensor.shape[1:]), device=tensor.device)
    return tensor.assign((_orthonormalized(draws) * float(gain)).reshape(tensor.shape))


def sparse_(tensor: Variable, sparsity: float, std: float = 0.01) -> Variable:
    """Draw a matrix from a normal distribution, and zero the share `sparsity` of each column."""
    _check(tensor, 2, 2)
    if not 0 <= sparsity <= 1:
        raise ArgumentError(f"sparsity must be between 0 and 1, not {sparsity}")
    shuffled = arrays.argsort(sampling.rand(tensor.shape, device=tensor.device), 0)
    is_zero = shuffled < math.ceil(sparsity * tensor.shape[0])
    return tensor.assign(where(is_zero, 0, normal_(tensor, 0.0, std).detach()))
