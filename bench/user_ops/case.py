"""An op with the way to make its inputs, and the seeded draws that inputs are made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Operands = tuple[NDArray[Any], ...]


@dataclass(frozen=True)
class Case:
    """`op(*inputs())` is timed, and `op(*inputs(**small), **small_statics)` suits a test."""

    op: Callable[..., Any]
    inputs: Callable[..., Operands]  # its keywords are sizes
    small: Mapping[str, int]
    small_statics: Mapping[str, int] = field(default_factory=dict)
    differentiable: bool = True  # with respect to every float32 operand
    peer_loops: bool = False  # a long Python loop, which torch.compile cannot take in useful time

    @property
    def sides(self) -> tuple[str, ...]:
        """What is timed: the op alone, and the op with its gradient."""
        return ("forward", "gradient") if self.differentiable else ("forward",)


def generator() -> np.random.Generator:
    return np.random.default_rng(0)


def normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> NDArray[np.float32]:
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def uniform(
    rng: np.random.Generator, *shape: int, low: float = 0.0, high: float = 1.0
) -> NDArray[np.float32]:
    return rng.uniform(low, high, shape).astype(np.float32)


def graph(rng: np.random.Generator, nodes: int, degree: int) -> Operands:
    """The row pointers and columns of a CSR graph whose mean degree is `degree`."""
    ptr = np.concatenate([[0], np.cumsum(rng.geometric(1 / degree, nodes))])
    return ptr, rng.integers(0, nodes, ptr[-1])
