"""The `jit` decorator: an op whose function takes tensors, and is fused as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.passes.mixed_precision import as_precision
from jitnet.eager.jit.dispatch import F, Op, for_caller
from jitnet.errors import GradientError
from jitnet.lang.tracing import at_precision


class Jit(Op):
    """A function of tensors, fused as a whole."""

    def __init__(self, function: Callable[..., Any], precision: Precision = None) -> None:
        super().__init__(function)
        self._precision = precision

    def _operand(self, x: Any) -> Any:
        return for_caller(x)

    def _invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with at_precision(self._precision):
            return self._function(*args, **kwargs)

    def gradient(self, rule: F) -> F:
        """Only an op can have a hand-written gradient."""
        raise GradientError(
            f"{self._name} is under @jn.jit; make it a @jn.op to give it a gradient"
        )


@overload
def jit(function: Callable[..., Any], precision: int | str = 32) -> Jit: ...
@overload
def jit(*, precision: int | str) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(function: Callable[..., Any] | None = None, precision: int | str = 32) -> Any:
    """Trace a function of tensors once, and fuse it. It is traced again if what it reads changes.

    With `precision` 16 or "bf16", GEMMs take 16-bit operands and accumulate in float32; "tf32"
    allows that mode of a GPU's tensor cores. Arguments, results and Variables keep their types.
    """
    make = functools.partial(Jit, precision=as_precision(precision))
    return make if function is None else make(function)
