"""The `Dropout` layer."""

from __future__ import annotations

from typing import Any

from jitnet.eager.jit.watching import dynamic_scalar, watch
from jitnet.eager.ops.convert import as_tensor_like
from jitnet.eager.ops.sampling import probability
from jitnet.nn.functional import dropout
from jitnet.nn.module import Module


class Dropout(Module):
    """In training, zeroes elements with probability `p` and scales the others by `1 / (1 - p)`."""

    _p: float

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = p

    @property
    def p(self) -> float:
        """The probability, which a jitted step reads at each call."""
        return self._p

    @p.setter
    def p(self, p: float) -> None:
        vars(self)["_p"] = probability(p)

    def forward(self, x: Any) -> Any:
        x = as_tensor_like(x)
        if not self.training or watch(lambda: self.p == 0):
            return x
        return dropout(x, dynamic_scalar(lambda: self.p, "float64", x.device))

    def __repr__(self) -> str:
        return f"Dropout(p={self.p})"
