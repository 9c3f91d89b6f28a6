"""The `range` of CPU kernels, whose step is positive.

numba's own handles any step, and takes five times the LLVM IR. That is most of a small kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing import templates
from numba.extending import models, register_model

from jitnet.backends.llvm.vectors import I64

_STATE = ir.LiteralStructType([I64.as_pointer(), I64, I64])  # the next value, the stop, the step


class _Counter(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("counter", types.int64)


@register_model(_Counter)
class _CounterModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Counter) -> None:
        super().__init__(manager, kind, _STATE)


def counting_range(*bounds: int) -> None:
    """`range([start,] stop[, step])`."""


def with_counting_range(function: Any, scope: dict[str, Any]) -> Any:
    """`function` with the globals `scope`. numba lets no global shadow a builtin."""
    code, name = function.__code__, counting_range.__name__
    names = tuple(name if x == "range" else x for x in code.co_names)
    return FunctionType(code.replace(co_names=names), scope | {name: counting_range})


@templates.infer_global(counting_range)
class _Template(templates.AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Sequence[Any], _: Any) -> Any:
        return templates.signature(_Counter(), *[types.int64] * len(args))


def _start(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    start, stop, step = (*[I64(0)] * (len(args) == 1), *args, I64(1))[:3]
    state = _STATE(ir.Undefined)
    for position, field in enumerate((cgutils.alloca_once_value(builder, start), stop, step)):
        state = builder.insert_value(state, field, position)
    return state


def _advance(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    counter, stop, step = (builder.extract_value(args[0], position) for position in range(3))
    builder.store(builder.add(value := builder.load(counter), step), counter)
    pair = context.get_value_type(signature.return_type)(ir.Undefined)
    pair = builder.insert_value(pair, value, 0)
    return builder.insert_value(pair, builder.icmp_signed("<", value, stop), 1)


lower_builtin(counting_range, types.VarArg(types.int64))(_start)
lower_builtin("iternext", _Counter)(_advance)
