"""Stateless layers: the activations, `Flatten` and `Identity`.

`inplace` is accepted for compatibility with PyTorch and ignored: tensors are immutable.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitnet.eager.ops import arrays, elementwise, nn
from jitnet.nn.module import Module


class Identity(Module):
    """Returns its input. Constructor arguments are ignored, so it can replace any layer."""

    def __init__(self, *settings: Any, **keywords: Any) -> None:
        super().__init__()

    def forward(self, x: Any) -> Any:
        return x


@dataclass(eq=False)
class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim` into one."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Any) -> Any:
        return arrays.flatten(x, self.start_dim, self.end_dim)


@dataclass(eq=False)
class _Activation(Module):
    inplace: bool = False


class ReLU(_Activation):
    """`max(x, 0)`."""

    def forward(self, x: Any) -> Any:
        return nn.relu(x)


class ReLU6(_Activation):
    """`x` clamped to [0, 6]."""

    def forward(self, x: Any) -> Any:
        return nn.relu6(x)


@dataclass(eq=False)
class LeakyReLU(Module):
    """`x` if positive, else `x * negative_slope`."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, x: Any) -> Any:
        return nn.leaky_relu(x, self.negative_slope)


@dataclass(eq=False)
class ELU(Module):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, x: Any) -> Any:
        return nn.elu(x, self.alpha)


@dataclass(eq=False)
class GELU(Module):
    """`x` times the normal CDF of `x`, or its "tanh" approximation."""

    approximate: str = "none"

    def forward(self, x: Any) -> Any:
        return nn.gelu(x, self.approximate)


class SiLU(_Activation):
    """`x * sigmoid(x)`."""

    def forward(self, x: Any) -> Any:
        return nn.silu(x)


class Mish(_Activation):
    """`x * tanh(softplus(x))`."""

    def forward(self, x: Any) -> Any:
        return nn.mish(x)


class Hardsigmoid(_Activation):
    """`x / 6 + 1 / 2`, clamped to [0, 1]."""

    def forward(self, x: Any) -> Any:
        return nn.hardsigmoid(x)


class Hardswish(_Activation):
    """`x * hardsigmoid(x)`."""

    def forward(self, x: Any) -> Any:
        return nn.hardswish(x)


@dataclass(eq=False)
class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`."""

    beta: float = 1.0

    def forward(self, x: Any) -> Any:
        return nn.softplus(x, self.beta)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Any) -> Any:
        return nn.sigmoid(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Any:
        return elementwise.tanh(x)


@dataclass(eq=False)
class Softmax(Module):
    """Exponentials along the axis `dim`, scaled to sum to one."""

    dim: int

    def forward(self, x: Any) -> Any:
        return nn.softmax(x, self.dim)


@dataclass(eq=False)
class LogSoftmax(Module):
    """The logarithm of `Softmax`."""

    dim: int

    def forward(self, x: Any) -> Any:
        return nn.log_softmax(x, self.dim)
