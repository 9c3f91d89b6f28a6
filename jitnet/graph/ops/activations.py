"""Converters for activations and the softmax family."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.graph.ops.registry import converts
from jitnet.kernels import activations, movement
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value

converts("Relu")(activations.relu)
converts("Sigmoid")(activations.sigmoid)
converts("Softsign")(activations.softsign)
converts("Mish")(activations.mish)
converts("HardSwish")(activations.hardswish)


@converts("Softplus")
def softplus(x: Value) -> Value:
    return activations.softplus(x)


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@converts("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return activations.leaky_relu(x, slope)


@converts("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.threshold(x, alpha)


@converts("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@converts("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.celu(x, alpha)


@converts("Selu")
def selu(
    x: Value, *, alpha: float = activations.SELU_ALPHA, gamma: float = activations.SELU_SCALE
) -> Value:
    return activations.selu(x, alpha=alpha, scale=gamma)


@converts("Gelu", approximate=("none", "tanh"))
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, approximate)


@converts("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.silu(x, alpha=alpha)


@converts("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hardsigmoid(x, alpha=alpha, beta=beta)


@converts("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return jl.cast(activations.shrink(x, lambd, bias), x.dtype)


def _gated(gate: Value, signal: Value) -> Value:
    if gate.ndim != signal.ndim or gate.shape != signal.shape:
        raise ShapeError(f"the gate has the shape {gate.shape}, but its signal {signal.shape}")
    return jl.cast(gate * signal, signal.dtype)


@converts("GeGLU", approximate=("none", "tanh"))
def gelu_gate(gate: Value, signal: Value, *, approximate: str = "none") -> Value:
    return _gated(activations.gelu(widened(gate), approximate), signal)


@converts("SwiGLU")
def swish_gate(gate: Value, signal: Value, *, alpha: float = 1.0) -> Value:
    return _gated(activations.silu(widened(gate), alpha=alpha), signal)


@converts("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return activations.softmax(x, axis)


@converts("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return activations.log_softmax(x, axis)


@converts("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return activations.hardmax(x, axis)


def _from_axis(x: Value, axis: int) -> range:
    """Before opset 13, these three nodes treat `axis` and all later axes as one."""
    return range(jl.normalize_axis(axis, x.ndim), x.ndim)


@converts("Softmax")
def flat_softmax(x: Value, *, axis: int = 1) -> Value:
    return activations.softmax(x, _from_axis(x, axis))


@converts("LogSoftmax")
def flat_log_softmax(x: Value, *, axis: int = 1) -> Value:
    return activations.log_softmax(x, _from_axis(x, axis))


@converts("Hardmax")
def flat_hardmax(x: Value, *, axis: int = 1) -> Value:
    return movement.reshape(activations.hardmax(movement.flatten(x, axis)), x.shape)
