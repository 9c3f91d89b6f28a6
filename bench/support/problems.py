"""Loads a KernelBench problem: a file with `Model`, `get_init_inputs` and `get_inputs`.

Its sizes are the integers outside its classes. To shrink it, the largest is halved again and again,
together with those equal to it, for as long as the model still runs on meta tensors.
"""

from __future__ import annotations

import ast
import contextlib
import math
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

LEAST_SIZE = 8  # a smaller integer is a kernel size, a stride or the like
ELEMENT_COST = 50  # operations that take as long as writing an element
MOST_OPS = 4000  # a longer program has a loop, whose length is one of the sizes


class Problem:
    """One problem, at its own sizes until it is shrunk."""

    def __init__(self, path: Path) -> None:
        self._path, self._tree = path, ast.parse(path.read_text())
        drivers = (
            node
            for node in self._tree.body
            if isinstance(node, ast.Assign) or getattr(node, "name", "").startswith("get_")
        )
        literals = (x for node in drivers for x in ast.walk(node) if isinstance(x, ast.Constant))
        self._sizes = [x for x in literals if type(x.value) is int]
        self._load()

    def _load(self) -> None:
        self._names: dict[str, Any] = {"__name__": __name__}
        exec(compile(self._tree, self._path, "exec"), self._names)

    def model(self) -> torch.nn.Module:
        """A new model. Its batch norms use the batch's statistics, and its dropout is off."""
        model = self._names["Model"](*self._names["get_init_inputs"]()).eval()
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.train()
        return model

    def inputs(self) -> list[Any]:
        """New random inputs."""
        return list(self._names["get_inputs"]())

    def shrink(self, operations: float) -> None:
        """Halves sizes until a call costs at most `operations`, or none can be halved."""
        cost, free = self._cost(), list(self._sizes)
        while cost > operations and (free := [x for x in free if x.value >= LEAST_SIZE]):
            largest = max(x.value for x in free)
            equal = [x for x in free if x.value == largest]
            for chosen in [equal, *([x] for x in equal if len(equal) > 1)]:
                if (smaller := self._halved(chosen)) is not None:
                    cost = smaller
                    break
            else:
                free = [x for x in free if x not in equal]
        self._load()

    def _halved(self, sizes: list[ast.Constant]) -> float | None:
        """The cost with `sizes` halved. If the model then fails, None, and they are restored."""
        value = sizes[0].value
        for size in sizes:
            size.value = value // 2
        with contextlib.suppress(RuntimeError, ValueError, AssertionError, IndexError):
            return self._cost()
        for size in sizes:
            size.value = value
        return None

    def _cost(self) -> float:
        with torch.device("meta"):
            self._load()
            inputs = self.inputs()
        try:
            with torch.device("meta"):
                model = self.model()
        except RuntimeError:  # its constructor reads a tensor
            model = self.model().to("meta")
        try:
            with torch.no_grad(), torch.device("meta"), _Counter() as counter:
                model(*inputs)
        except _TooLong:
            return math.inf
        return counter.operations + _writing([*inputs, *model.parameters()])


class _TooLong(Exception):
    pass


def _writing(tree: Any) -> int:
    return ELEMENT_COST * sum(x.numel() for x in tree_leaves(tree) if isinstance(x, torch.Tensor))


class _Counter(TorchDispatchMode):
    """Adds up the arithmetic of GEMMs and convolutions, and the cost of writing each result."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self._ops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ops += 1
        if self._ops > MOST_OPS:
            raise _TooLong
        result = op(*args, **kwargs or {})
        if flops := flop_registry.get(op.overloadpacket):
            self.operations += flops(*args, **kwargs or {}, out_val=result)
        self.operations += 0 if op.is_view else _writing(result)
        return result
