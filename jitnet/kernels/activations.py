"""Activation functions and softmax. All of them propagate NaN."""

from __future__ import annotations

import math

import jitnet.lang as jl
from jitnet.errors import ArgumentError
from jitnet.kernels.movement import split
from jitnet.kernels.reductions import amax, argmax, sum
from jitnet.kernels.utils.axes import Axes
from jitnet.kernels.utils.precision import float_type, widened
from jitnet.lang import Operand, Scalar, Value

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805


@jl.define
def relu(x: Value) -> Value:
    """Rectified linear unit: `max(x, 0)`."""
    return jl.maximum(x, 0)


@jl.define
def relu6(x: Value) -> Value:
    """`x` clamped to [0, 6]."""
    return jl.clip(x, 0, 6)


@jl.define
def hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """`x` clamped to [`min_val`, `max_val`]."""
    return jl.clip(x, min_val, max_val)


@jl.define
def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    """`x` if positive, else `x * negative_slope`. A tensor of slopes broadcasts (PReLU)."""
    return jl.elementwise(lambda x, slope: jl.where(x > 0, x, x * slope), x, negative_slope)


@jl.define
def prelu(x: Value, weight: Value) -> Value:
    """`leaky_relu` with one slope, or with one for each channel of axis 1."""
    if weight.ndim != 1 or x.ndim < 2:
        return leaky_relu(x, weight)
    return leaky_relu(x, jl.compute(weight.shape + (1,) * (x.ndim - 2), lambda c, *_: weight[c]))


@jl.define
def threshold(x: Value, threshold: float, value: float = 0) -> Value:
    """`x` where it is above `threshold`, and `value` elsewhere."""
    return jl.where(x <= threshold, value, x)


def _exponential_linear(x: Scalar, alpha: float) -> Scalar:
    """At zero, takes the left first derivative and the right second derivative, as PyTorch does."""
    return jl.where(x < 0, alpha * jl.expm1(x), jl.where(x > 0, x, alpha * x))


@jl.define
def elu(x: Value, alpha: float = 1.0) -> Value:
    """Exponential linear unit: `x` if positive, else `alpha * (exp(x) - 1)`."""
    return jl.elementwise(lambda x: _exponential_linear(x, alpha), x)


@jl.define
def celu(x: Value, alpha: float = 1.0) -> Value:
    """Continuously differentiable ELU: `x` if positive, else `alpha * (exp(x / alpha) - 1)`."""
    return jl.elementwise(lambda x: jl.where(x < 0, alpha * jl.expm1(x / alpha), x), x)


@jl.define
def selu(x: Value, *, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE) -> Value:
    """Self-normalizing ELU: `scale * elu(x, alpha)`."""
    return jl.elementwise(lambda x: scale * _exponential_linear(x, alpha), x)


@jl.define
def gelu(x: Value, approximate: str = "none") -> Value:
    """Gaussian error linear unit: `x` times the normal CDF of `x`, or its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"approximate must be 'none' or 'tanh', not {approximate!r}")

    def formula(x: Scalar) -> Scalar:
        if approximate == "tanh":
            return 0.5 * x * (1 + jl.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + jl.erf(x * math.sqrt(0.5)))

    return jl.elementwise(formula, x)


@jl.define
def sigmoid(x: Value) -> Value:
    """The logistic function, `1 / (1 + exp(-x))`."""
    return jl.sigmoid(x)


@jl.define
def silu(x: Value, *, alpha: float = 1.0) -> Value:
    """`x * sigmoid(alpha * x)`, also known as swish."""
    return jl.elementwise(lambda x: x * jl.sigmoid(alpha * x), x)


@jl.define
def glu(x: Value, axis: int = -1) -> Value:
    """Gated linear unit: `a * sigmoid(b)`, where `x` is split in two along `axis` into `a, b`."""
    return jl.elementwise(lambda signal, gate: signal * jl.sigmoid(gate), *split(x, 2, axis))


@jl.define
def softplus(x: Value, beta: float = 1.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, a smooth `relu`."""
    return jl.elementwise(lambda x: jl.softplus(x * float(beta)) / beta, x)


@jl.define
def logsigmoid(x: Value) -> Value:
    """`log(sigmoid(x))`, accurate for large `|x|`."""
    return jl.elementwise(lambda x: -jl.softplus(x * -1.0), x)


@jl.define
def mish(x: Value) -> Value:
    """`x * tanh(softplus(x))`."""
    return jl.elementwise(lambda x: x * jl.tanh(jl.softplus(x * 1.0)), x)


@jl.define
def softsign(x: Value) -> Value:
    """`x / (1 + |x|)`."""
    return jl.elementwise(lambda x: x / (1 + jl.fabs(x)), x)


@jl.define
def hardsigmoid(x: Value, *, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    """`alpha * x + beta`, clamped to [0, 1]."""
    return jl.elementwise(lambda x: jl.clip(alpha * x + beta, 0, 1), x)


@jl.define
def hardswish(x: Value) -> Value:
    """`x * hardsigmoid(x)`."""
    return jl.elementwise(lambda x: x * jl.clip(x * (1 / 6) + 0.5, 0, 1), x)


@jl.define
def shrink(x: Value, lambd: float = 0.5, bias: float = 0.0) -> Value:
    """Zero within `lambd` of zero, and elsewhere `x` moved toward zero by `bias`."""
    return jl.elementwise(
        lambda x: jl.where(jl.fabs(x) <= lambd, 0, jl.where(x < 0, x + bias, x - bias)), x
    )


def _shifted(x: Value, axis: Axes) -> Value:
    """`x - max(x)`, which keeps `exp` finite and leaves the softmax unchanged."""
    wide = widened(x)
    return wide - jl.stop_gradient(amax(wide, axis, keepdims=True))


@jl.define
def softmax(x: Value, axis: Axes = -1) -> Value:
    """Exponentials along `axis`, scaled to sum to one."""
    weights = jl.exp(_shifted(x, axis))
    return jl.cast(weights * (1 / sum(weights, axis, keepdims=True)), float_type(x.dtype))


@jl.define
def log_softmax(x: Value, axis: Axes = -1) -> Value:
    """The logarithm of `softmax`, accurate where that rounds to zero or to one."""
    shifted = _shifted(x, axis)
    # Each maximum adds exactly 1 to the sum. Counted separately, it cannot absorb small terms.
    is_max = jl.cast(shifted == 0, shifted.dtype)
    excess = sum(jl.exp(shifted) - is_max, axis, keepdims=True)
    excess += sum(is_max, axis, keepdims=True) - 1
    return jl.cast(shifted - jl.log1p(excess), float_type(x.dtype))


@jl.define
def hardmax(x: Value, axis: int = -1) -> Value:
    """One at the first maximum along `axis`, and zero elsewhere."""
    axis = jl.normalize_axis(axis, x.ndim)
    if x.size == 0:
        return x
    positions = jl.compute(x.shape, lambda *index: index[axis])
    return jl.cast(positions == argmax(x, axis, keepdims=True), x.dtype)
