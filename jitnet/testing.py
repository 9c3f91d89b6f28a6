"""Test helpers: comparing two results, and checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jitnet.compiler.ir.dtypes import Array, is_float
from jitnet.eager.autograd.backward import along_tape, seed_for
from jitnet.eager.autograd.tape import no_grad, recording
from jitnet.eager.base import TensorBase
from jitnet.eager.tensors import tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, ShapeError
from jitnet.utils import pytree

__all__ = ["Difference", "check_gradients", "compare"]

_EACH_ELEMENT = 8  # a larger operand is probed along random directions instead
_DIRECTIONS = 3


class Difference(NamedTuple):
    """How far a result lies from the expected one. A NaN on one side alone is infinitely far."""

    relative: float
    """`norm(actual - expected) / norm(expected)`."""
    largest: float
    position: tuple[int, ...] | None
    """Where the largest difference is; None if there are no elements."""


def compare(actual: Any, expected: Any) -> Difference:
    """The difference between two tensors or arrays of one shape."""
    wide = np.complex128 if np.iscomplexobj(actual) or np.iscomplexobj(expected) else np.float64
    got, wanted = (np.asarray(x).astype(wide) for x in (actual, expected))
    if got.shape != wanted.shape:
        raise ShapeError(f"cannot compare the shapes {got.shape} and {wanted.shape}")
    with np.errstate(all="ignore"):
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        gaps = np.where(same, 0, np.nan_to_num(abs(got - wanted), nan=np.inf, posinf=np.inf))
        scale = np.sum(np.square(np.abs(wanted)), where=np.isfinite(wanted))
        relative = np.sqrt(np.sum(np.square(gaps)) / scale) if gaps.any() else 0.0
    position = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape))) if gaps.size else None
    return Difference(float(relative), float(gaps.max(initial=0)), position)


def check_gradients(
    f: Callable[..., Any],
    *args: Any,
    step: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
    **statics: Any,
) -> None:
    """Raises AssertionError unless the gradients of `f(*args, **statics)` are numerically right.

    Every float array or tensor among `args` is checked, in float64, against central differences
    of a random weighting of all float results. Keep the operands a `step` away from kinks, such as
    ties in a maximum.
    """
    total = _WeightedSum(f, args, statics)
    for number, derived in total.gradients().items():
        for direction, label in _directions(derived.shape):
            ahead, behind = (total.perturbed(number, s * direction) for s in (step, -step))
            expected = (ahead - behind) / (2 * step)
            got = float(np.sum(derived * direction, where=direction != 0))
            if not abs(got - expected) <= atol + rtol * abs(expected):
                raise AssertionError(
                    f"the gradient of operand {number} is {got:.9g} {label}, "
                    f"but finite differences give {expected:.9g}"
                )


def _directions(shape: tuple[int, ...]) -> Iterator[tuple[Array, str]]:
    """The directions in which to perturb an operand, each with its description."""
    if np.prod(shape) > _EACH_ELEMENT:
        for direction in np.random.default_rng(1).standard_normal((_DIRECTIONS, *shape)):
            yield direction, "along a random direction"
        return
    for position in np.ndindex(shape):
        direction = np.zeros(shape)
        direction[position] = 1
        yield direction, f"at {list(position)}"


def _is_float(x: Any) -> bool:
    return isinstance(x, TensorBase | np.ndarray) and is_float(x.dtype)


class _WeightedSum:
    """A fixed random weighting of a call's results, as a function of its float operands."""

    def __init__(self, f: Callable[..., Any], args: Any, statics: dict[str, Any]) -> None:
        self._f, self._statics = f, statics
        self._leaves, self._structure = pytree.flatten(args)
        devices = (x.device for x in self._leaves if isinstance(x, TensorBase))
        self._device = next(devices, "cpu")
        self._primals = {
            n: np.array(x, np.float64) for n, x in enumerate(self._leaves) if _is_float(x)
        }
        if not self._primals:
            raise ArgumentError("check_gradients needs a float array or tensor among the arguments")
        random = np.random.default_rng(0)
        with no_grad():
            results = self._results(self._operands())
        if not results:
            raise ArgumentError("check_gradients needs a function that returns a float tensor")
        self._weights = [np.asarray(random.standard_normal(y.shape), y.dtype) for y in results]

    def gradients(self) -> dict[int, Array]:
        """The autodiff gradient for each float operand."""
        totals = {n: np.zeros_like(primal) for n, primal in self._primals.items()}
        variables = {n: Variable(x) for n, x in self._operands().items()}
        with recording(True):
            results = self._results(variables)
        for result, weight in zip(results, self._weights, strict=True):
            if result._tracked:
                with no_grad():
                    found = along_tape(result, seed_for(result, weight), retain=True)
                for n, variable in variables.items():
                    totals[n] += np.asarray(found.get(variable, 0))
        return totals

    def perturbed(self, number: int, change: Array) -> float:
        """The sum, with `change` added to one operand."""
        operands = self._operands()
        operands[number] = tensor(self._primals[number] + change, np.float64, self._device)
        with no_grad():
            pairs = zip(self._results(operands), self._weights, strict=True)
        return sum(float(np.sum(np.asarray(result) * weight)) for result, weight in pairs)

    def _operands(self) -> dict[int, Any]:
        return {n: tensor(primal, np.float64, self._device) for n, primal in self._primals.items()}

    def _results(self, operands: dict[int, Any]) -> list[Any]:
        leaves = [operands.get(n, leaf) for n, leaf in enumerate(self._leaves)]
        results = self._f(*pytree.unflatten(self._structure, leaves), **self._statics)
        return [y for y in pytree.flatten(results)[0] if isinstance(y, TensorBase) and _is_float(y)]
