"""Checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitnet import trees
from jitnet.compiler.dtypes import Array, is_float
from jitnet.eager.backward import along_tape
from jitnet.eager.base import TensorBase
from jitnet.eager.tape import recording
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError

__all__ = ["check_gradients"]

_EACH_ELEMENT = 64  # a larger operand is probed along random directions instead
_DIRECTIONS = 16


def check_gradients(
    f: Callable[..., Any],
    *args: Any,
    step: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    **statics: Any,
) -> None:
    """Raises AssertionError unless the gradients of `f(*args, **statics)` match central differences.

    Every float array or tensor among `args` is checked, in float64, against a random weighting of
    all float results. Keep the operands a `step` away from kinks, such as ties in a maximum.
    """
    leaves, structure = trees.flatten(args)
    arrays = {
        n: np.asarray(x) for n, x in enumerate(leaves) if isinstance(x, TensorBase | np.ndarray)
    }
    points = {n: a.astype(np.float64) for n, a in arrays.items() if is_float(a.dtype)}
    if not points:
        raise ArgumentError("check_gradients needs a float array or tensor among the arguments")
    device = next((x.device for x in leaves if isinstance(x, TensorBase)), "cpu")

    def results(operands: dict[int, Any]) -> list[Any]:
        given = trees.unflatten(structure, (operands.get(n, x) for n, x in enumerate(leaves)))
        outputs = trees.flatten(f(*given, **statics))[0]
        return [y for y in outputs if isinstance(y, TensorBase) and is_float(y.dtype)]

    random = np.random.default_rng(0)
    variables = {n: Variable(point, device=device) for n, point in points.items()}
    derived = {n: np.zeros_like(point) for n, point in points.items()}
    with recording(True):
        outputs = results(variables)
    weights = [np.asarray(random.standard_normal(y.shape), y.dtype) for y in outputs]
    for output, weight in zip(outputs, weights, strict=True):
        found = along_tape(output, Tensor.of_array(weight, device), True) if output._tracked else {}
        derived = {n: derived[n] + np.asarray(found.get(variables[n], 0)) for n in points}

    def weighted(number: int, point: Array) -> float:
        moved = {
            n: Tensor.of_array(np.array(p), device) for n, p in {**points, number: point}.items()
        }
        return sum(
            float(np.sum(np.asarray(y) * w)) for y, w in zip(results(moved), weights, strict=True)
        )

    for number, point in points.items():
        few = point.size <= _EACH_ELEMENT
        directions = (
            np.eye(point.size) if few else random.standard_normal((_DIRECTIONS, point.size))
        )
        for direction in (d.reshape(point.shape) for d in directions):
            ahead, behind = (weighted(number, point + s * direction) for s in (step, -step))
            expected, got = (
                (ahead - behind) / (2 * step),
                float(np.sum(derived[number] * direction)),
            )
            if not abs(got - expected) <= atol + rtol * abs(expected):
                place = (
                    f"at {np.argwhere(direction)[0].tolist()}"
                    if few
                    else "along a random direction"
                )
                raise AssertionError(
                    f"the gradient of operand {number} is {got:.9g} {place}, "
                    f"but finite differences give {expected:.9g}"
                )
