"""Matrix multiplications and convolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import contractions, reductions
from jitnet.kernels import convolution as convolutions
from jitnet.kernels.movement import broadcast_to
from jitnet.lang import DType, Scalar, Value
from jitnet.torch.ops.registry import convert_all, converts
from jitnet.torch.vjp import vjp


@converts("addmm baddbmm")
def addmm(bias: Value, a: Value, b: Value, *, beta: Any, alpha: Any, dtype: DType) -> Value:
    """One formula, so that 16-bit floats are rounded once. With `beta` zero, `bias` is not read."""
    bias = broadcast_to(bias, shape := (*a.shape[:-1], b.shape[-1]))
    alpha, beta = (alpha, beta) if jl.is_float(dtype) else (int(alpha), int(beta))

    def process(*index: Scalar) -> Scalar:
        *batch, i, j = index
        total = jl.sum(a[*batch, i, k] * b[*batch, k, j] for k in jl.range(a.shape[-1]))
        total = total if alpha == 1 else total * alpha
        return total if beta == 0 else total + (bias[index] if beta == 1 else bias[index] * beta)

    return jl.compute(shape, process, dtype)


def per_axis(setting: Sequence[int]) -> Any:
    """In ATen, a list of one item serves for all axes."""
    return setting[0] if len(setting) == 1 else tuple(setting)


@converts("convolution")
def convolution(x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    *geometry, transposed, output_padding, groups = settings
    stride, padding, dilation = map(per_axis, geometry)
    if not transposed:
        return convolutions.conv(x, weight, bias, stride, padding, dilation, groups)
    extra = per_axis(output_padding)
    return convolutions.conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)


@converts("convolution_backward")
def convolution_backward(grad: Value, x: Value, weight: Value, _: Any, *rest: Any) -> list[Any]:
    *settings, wanted = rest
    parts: list[Callable[[], Value]] = [
        lambda: vjp(lambda x: convolution(x, weight, None, *settings), [x], [grad])[0],
        lambda: vjp(lambda weight: convolution(x, weight, None, *settings), [weight], [grad])[0],
        lambda: reductions.sum(grad, [0, *range(2, grad.ndim)]),
    ]
    return [part() if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]


@converts("col2im", when=lambda args: args["self"].ndim == 3)
def col2im(x: Value, size: Sequence[int], *settings: Sequence[int]) -> Value:
    return convolutions.fold(x, size, *map(per_axis, settings))


convert_all({"mm bmm mv dot": contractions.matmul})
