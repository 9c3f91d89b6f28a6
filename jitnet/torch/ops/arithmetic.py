"""Python's arithmetic on symbolic sizes, as it appears among the nodes of a graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

_OPERATORS = "add sub mul floordiv truediv mod neg pos pow eq ne lt le gt ge and_ or_"

ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (getattr(operator, x) for x in _OPERATORS.split())},
    math.floor: math.floor,
    math.ceil: math.ceil,
    math.trunc: math.trunc,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_not: operator.not_,
    torch.sym_int: math.trunc,
    torch.sym_float: lambda size: size * 1.0,
    torch.sym_sum: lambda *terms: sum(terms[0] if isinstance(terms[0], list | tuple) else terms),
    torch._sym_sqrt: lambda size: size**0.5,
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}
