"""The `jit` decorator: an op whose function takes tensors, and is fused as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.passes.mixed_precision import as_precision
from jitnet.eager.jit.dispatch import F, Op, for_caller
from jitnet.eager.jit.specialization import SizeHint, as_size_hint
from jitnet.errors import GradientError
from jitnet.lang.tracing import at_precision


class Jit(Op):
    """A function of tensors, fused as a whole."""

    def __init__(
        self, function: Callable[..., Any], precision: Precision = None, size_hint: SizeHint = None
    ) -> None:
        super().__init__(function)
        self._precision, self._size_hint = precision, size_hint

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
def jit(
    function: Callable[..., Any], precision: int | str = 32, *, size_hint: SizeHint = None
) -> Jit: ...
@overload
def jit(
    *, precision: int | str = 32, size_hint: SizeHint = None
) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(
    function: Callable[..., Any] | None = None,
    precision: int | str = 32,
    *,
    size_hint: SizeHint = None,
) -> Any:
    """Trace a function of tensors once, and fuse it. It is traced again if what it reads changes.

    With `precision` 16 or "bf16", GEMMs take 16-bit operands and accumulate in float32; "tf32"
    allows that mode of a GPU's tensor cores. Arguments, results and Variables keep their types.
    `size_hint` is the length that kernels for symbolic sizes are tuned for. With "traced", each
    size counts as its length in the call that made it symbolic.
    """
    make = functools.partial(
        Jit, precision=as_precision(precision), size_hint=as_size_hint(size_hint)
    )
    return make if function is None else make(function)
