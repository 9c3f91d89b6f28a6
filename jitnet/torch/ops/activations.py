"""Activations and softmax. A backward op that is given the input is the VJP of its forward op.

`log_softmax` is left to its decomposition. The backward pass then recomputes it from the logits
and two numbers a row, where it would otherwise be saved whole, in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import activations, reductions
from jitnet.kernels.attention import attention_weights
from jitnet.kernels.movement import swapaxes
from jitnet.kernels.utils.precision import widened
from jitnet.lang import DType, Value
from jitnet.torch.ops.elementwise import promoted
from jitnet.torch.ops.reductions import along_axis
from jitnet.torch.ops.registry import convert_all, converts
from jitnet.torch.vjp import vjp


def _backward(forward: Callable[..., Value], grad: Value, x: Value, *settings: Any) -> Value:
    return vjp(lambda x: forward(x, *settings), [widened(x)], [grad])[0]


@converts("elu")
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return jl.elementwise(
        lambda x: jl.where(x > 0, x * scale, jl.expm1(x * input_scale) * (alpha * scale)), x
    )


@converts("softplus")
def softplus(x: Value, beta: float, threshold: float) -> Value:
    return jl.where(widened(x) * beta > threshold, x, activations.softplus(x, beta))


@converts("_softmax")
def softmax(x: Value, axis: int, half_to_float: bool) -> Any:
    return along_axis(activations.softmax, widened(x) if half_to_float else x, axis)


@converts("_safe_softmax")
def safe_softmax(x: Value, axis: int, _: Any, *, dtype: DType) -> Any:
    def weights(x: Value, axis: int) -> Value:
        return swapaxes(attention_weights(swapaxes(x, axis, -1)), axis, -1)

    return along_axis(weights, widened(jl.cast(x, dtype)), axis)


@converts("_softmax_backward_data")
def softmax_backward(grad: Value, y: Value, axis: int, _: Any) -> Value:
    grad, y = widened(grad), widened(y)
    return y * (grad - reductions.sum(grad * y, axis if y.ndim else None, keepdims=True))


convert_all(
    {
        "relu": activations.relu,
        "leaky_relu": activations.leaky_relu,
        "silu": lambda x: activations.silu(x),
        "mish": activations.mish,
        "hardsigmoid": lambda x: activations.hardsigmoid(x),
        "hardswish": activations.hardswish,
        "gelu": lambda x, *, approximate: activations.gelu(x, approximate),
        "gelu_backward": (
            lambda grad, x, *, approximate: _backward(activations.gelu, grad, x, approximate)
        ),
        "silu_backward": lambda grad, x: _backward(activations.silu, grad, x),
        "mish_backward": lambda grad, x: _backward(activations.mish, grad, x),
        "threshold_backward": lambda grad, x, threshold: jl.where(x <= threshold, 0, grad),
        "tanh_backward": promoted(lambda grad, y: grad * (1 - y * y)),
        "sigmoid_backward": promoted(lambda grad, y: grad * (1 - y) * y),
    }
)
