"""The base of traced objects, which explains why Python cannot have their concrete values."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any, ClassVar

from jitnet.errors import TraceError
from jitnet.lang.operators import Operators
from jitnet.lang.tracing import trace_error, user_line


class Traced(Operators):
    """The base of traced objects. Asking for a concrete value raises an error with advice."""

    __slots__ = ()

    _to_complex: ClassVar[Callable[[Any], Any]]
    """`Complex.of`. That class is built on this one, so it registers itself here."""

    def _concretize(self, advice: str) -> Any:
        raise trace_error(advice)

    def __bool__(self) -> bool:
        advice = (
            "a traced value has no truth value: use jl.where instead of `if`, jl.minimum and "
            "jl.maximum instead of min() and max(), and &, | and ~ instead of and, or and not"
        )
        try:
            return bool(self._concretize(advice))
        except TraceError:
            if not re.search(r"\n\s*while\b", user_line()):
                raise
            raise trace_error(
                "Python's `while` cannot test a traced value: use jl.while_loop(proceed, step, "
                "init) for one element, or jl.loop with proceed= for whole tensors"
            ) from None

    def __float__(self) -> float:
        try:
            return float(self._concretize(""))
        except TraceError:
            names = re.findall(r"math\.(\w+)\(", user_line())
            fix = " and ".join(f"jl.{name} instead of math.{name}" for name in names)
            fix = fix or "jl.exp, jl.sqrt and their kin instead of math's, and jl.cast for float()"
            raise trace_error(f"a traced value is not a Python float: use {fix}") from None

    def __int__(self) -> int:
        return int(
            self._concretize("a traced value is not a Python integer: use jl.cast for int()")
        )

    def __index__(self) -> int:
        advice = (
            "a traced value is not a Python integer: use jl.range instead of range(), and pass "
            "a list or array that it indexes as an operand, or through jl.constant"
        )
        return operator.index(self._concretize(advice))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._concretize("use jl.round instead of round() on a traced value"), digits)

    def __trunc__(self) -> int:
        return int(self._concretize("use jl.trunc instead of math.trunc on a traced value"))

    def _foreign_ufunc(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        advice = f"numpy cannot compute with a traced value: use jl.{ufunc.__name__} or its kin"
        plain = [x._concretize(advice) if isinstance(x, Traced) else x for x in operands]
        return getattr(ufunc, method)(*plain, **options)
