"""Wrapped ops, which are inlined."""

from __future__ import annotations

from jitnet.lang import Value
from jitnet.torch import custom_op, functions
from jitnet.torch.ops.registry import converts


@converts(custom_op.call.name())
def call(operands: list[Value], key: str) -> list[Value]:
    return functions.function_of(key)(*operands)
