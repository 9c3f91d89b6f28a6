"""Layers with no weights that apply one function: the activations, `Flatten` and `Identity`.

`inplace` is taken for PyTorch's sake, and changes nothing: no tensor is ever written to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitnet.eager.ops import arrays, elementwise, nn
from jitnet.nn.module import Module


class Identity(Module):
    """The input itself. Settings are ignored, so that it can stand in for any layer."""

    def __init__(self, *settings: Any, **keywords: Any) -> None:
        super().__init__()

    def forward(self, x: Any) -> Any:
        return x


@dataclass(eq=False)
class Flatten(Module):
    """The axes from `start_dim` to `end_dim` merged into one."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Any) -> Any:
        return arrays.flatten(x, self.start_dim, self.end_dim)


@dataclass(eq=False)
class ReLU(Module):
    """`max(x, 0)`."""

    inplace: bool = False

    def forward(self, x: Any) -> Any:
        return nn.relu(x)


@dataclass(eq=False)
class ReLU6(Module):
    """`x` held between 0 and 6."""

    inplace: bool = False

    def forward(self, x: Any) -> Any:
        return nn.relu6(x)


@dataclass(eq=False)
class LeakyReLU(Module):
    """`x`, scaled where it is negative."""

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
    """`x` times the normal distribution function, or its "tanh" approximation."""

    approximate: str = "none"

    def forward(self, x: Any) -> Any:
        return nn.gelu(x, self.approximate)


@dataclass(eq=False)
class SiLU(Module):
    """`x * sigmoid(x)`."""

    inplace: bool = False

    def forward(self, x: Any) -> Any:
        return nn.silu(x)


@dataclass(eq=False)
class Mish(Module):
    """`x * tanh(softplus(x))`."""

    inplace: bool = False

    def forward(self, x: Any) -> Any:
        return nn.mish(x)


@dataclass(eq=False)
class Hardsigmoid(Module):
    """`x / 6 + 1 / 2`, held between 0 and 1."""

    inplace: bool = False

    def forward(self, x: Any) -> Any:
        return nn.hardsigmoid(x)


@dataclass(eq=False)
class Hardswish(Module):
    """`x * hardsigmoid(x)`."""

    inplace: bool = False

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
