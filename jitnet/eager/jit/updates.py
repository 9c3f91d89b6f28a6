"""`Update`: a built-in op that writes its results to the Variables that it is given."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from jitnet.eager.autograd.tape import RECORDING
from jitnet.eager.jit.cache_key import SCALAR, SIZE
from jitnet.eager.jit.dispatch import Op
from jitnet.lang.tracing import ACTIVE


class Update(Op):
    """Its function takes a list of Variables' values first, and returns the new value of each.

    An eager call is one atomic step, which reuses their memory. No gradient is recorded. `sizes`
    and `scalars` are as for `builtin`.
    """

    _writes_operands = True

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        sizes: Collection[str] = (),
        scalars: Collection[str] = (),
    ) -> None:
        super().__init__(function, dict.fromkeys(sizes, SIZE) | dict.fromkeys(scalars, SCALAR))

    def __call__(self, variables: list[Any], /, *args: Any) -> None:
        token = RECORDING.set(False)
        try:
            if ACTIVE.get() is None:
                self._call((variables, *args), {}, None)
                return
            for variable, value in zip(
                variables, self._nested((variables, *args), {}), strict=True
            ):
                variable.assign(value)
        finally:
            RECORDING.reset(token)
