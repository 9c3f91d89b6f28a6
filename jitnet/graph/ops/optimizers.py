"""Converters for ONNX's training domain: Gradient, Momentum, Adagrad and Adam."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.eager.autograd.transforms import grad
from jitnet.eager.tensors import Tensor
from jitnet.errors import ArgumentError
from jitnet.graph.ops.operands import single
from jitnet.graph.ops.registry import Body, converts
from jitnet.kernels import reductions
from jitnet.lang import Value
from jitnet.lang.tracing import current

TRAINING = "ai.onnx.preview.training"


@converts("Gradient", domain=TRAINING)
def gradient(
    *inputs: Value, xs: Sequence[str], y: str, zs: Sequence[str] = (), body: Body
) -> tuple[Value, ...]:
    """The gradients of `sum(y)`. The importer adds `body`, the subgraph from the inputs to `y`."""
    device = current().device

    def total(*varied: Any) -> Tensor:
        [result] = body([*map(jl.as_value, varied), *inputs[len(xs) :]])
        return Tensor(reductions.sum(result), device)

    gradients = grad(total, range(len(xs)))(*(Tensor(x, device) for x in inputs[: len(xs)]))
    return tuple(map(jl.as_value, gradients))


def _each(
    step: Callable[..., tuple[Value, ...]], inputs: Sequence[Value], kinds: int
) -> tuple[Value, ...]:
    """Apply `step` to each parameter. Inputs and results are grouped by kind, not by parameter."""
    count, rest = divmod(len(inputs), kinds)
    if rest or not count:
        raise ArgumentError(f"each tensor takes {kinds} inputs, but there are {len(inputs)} in all")
    results = [[jl.cast(r, inputs[n].dtype) for r in step(*inputs[n::count])] for n in range(count)]
    return tuple(result for kind in zip(*results, strict=True) for result in kind)


@converts("Momentum", domain=TRAINING, mode=("standard", "nesterov"))
def momentum(
    rate: Value,
    count: Value,
    *inputs: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Value, ...]:
    def step(x: Value, g: Value, velocity: Value) -> tuple[Value, ...]:
        g = g + norm_coefficient * x
        velocity = alpha * velocity + jl.where(single(count) > 0, beta * g, g)
        direction = g + alpha * velocity if mode == "nesterov" else velocity
        return x - single(rate) * direction, velocity

    return _each(step, inputs, kinds=3)


@converts("Adagrad", domain=TRAINING)
def adagrad(
    rate: Value,
    count: Value,
    *inputs: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Value, ...]:
    decayed = single(rate) / (1 + jl.cast(single(count), rate.dtype) * decay_factor)

    def step(x: Value, g: Value, squares: Value) -> tuple[Value, ...]:
        g = g + norm_coefficient * x
        squares = squares + g * g
        return x - decayed * g / (jl.sqrt(squares) + epsilon), squares

    return _each(step, inputs, kinds=3)


@converts("Adam", domain=TRAINING)
def adam(
    rate: Value,
    count: Value,
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Value, ...]:
    t = jl.cast(single(count), "float64")  # `1 - beta**t` would cancel in float32
    corrected = single(rate) * jl.where(t > 0, jl.sqrt(1 - beta**t) / (1 - alpha**t), 1)

    def step(x: Value, g: Value, mean: Value, square: Value) -> tuple[Value, ...]:
        g = g + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * g
        square = beta * square + (1 - beta) * g * g
        moved = x - jl.cast(corrected, x.dtype) * mean / (jl.sqrt(square) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, square

    return _each(step, inputs, kinds=4)
