"""Gradient clipping, to call between `backward` and `step`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from jitnet.eager.ops.arrays import zeros
from jitnet.eager.ops.elementwise import astype, clip, maximum, minimum
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError
from jitnet.nn.functional import power_sum
from jitnet.nn.module import Module


def _with_gradients(parameters: Variable | Iterable[Variable], name: str, limit: Any) -> list[Any]:
    if isinstance(limit, int | float) and not limit >= 0:
        raise ArgumentError(f"{name} must be at least 0, not {limit}")
    if isinstance(parameters, Module):
        raise ArgumentError("clipping takes Variables: pass module.parameters(), not the module")
    given = [parameters] if isinstance(parameters, Variable) else parameters
    return [p for p in given if p.requires_grad and p.grad is not None]


def clip_grad_norm(
    parameters: Variable | Iterable[Variable], max_norm: Any, norm_type: float = 2.0
) -> Any:
    """Scale the gradients so that their global norm is at most `max_norm`. Returns the old norm."""
    if not norm_type > 0:
        raise ArgumentError(f"norm_type must be positive, not {norm_type}")
    if not (trained := _with_gradients(parameters, "max_norm", max_norm)):
        return zeros(())
    if norm_type == math.inf:
        norm = functools.reduce(maximum, (abs(p.grad).max() for p in trained))
    else:
        norm = sum(power_sum(p.grad, norm_type) for p in trained) ** (1 / norm_type)
    scale = minimum(max_norm / (norm + 1e-6), 1.0)
    for parameter in trained:
        scaled = parameter.grad * scale
        same = scaled.dtype == parameter.dtype
        parameter.grad = scaled if same else astype(scaled, parameter.dtype)
    return norm


def clip_grad_value(parameters: Variable | Iterable[Variable], clip_value: Any) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    for parameter in _with_gradients(parameters, "clip_value", clip_value):
        parameter.grad = clip(parameter.grad, -clip_value, clip_value)
