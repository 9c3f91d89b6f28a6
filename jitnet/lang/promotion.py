"""Type promotion: numpy 2's rules, except that float64 appears only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jitnet.compiler.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    arithmetic_type,
    is_float,
    is_half,
)
from jitnet.compiler.ir.expr import Apply, Expr
from jitnet.compiler.ir.primitives import PRIMITIVES, Accepts
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.errors import DTypeError


class Type(NamedTuple):
    """An element type. Indices, sizes and Python numbers are `weak`: they adopt a tensor's."""

    dtype: DType
    weak: bool = False

    @property
    def arithmetic(self) -> DType:
        """The type that expressions of this type compute in.

        A low-precision or sub-byte type is rounded only when it is stored or cast. A weak float
        stays in float64 until it is combined with a tensor.
        """
        if self.weak and is_float(self.dtype):
            return FLOAT64
        return arithmetic_type(self.dtype)


def promote(types: Iterable[Type]) -> Type:
    """The common type of operands of `types`."""
    types = list(types)
    strong = list({t.dtype: None for t in types if not t.weak})
    weak = {t.dtype for t in types if t.weak}
    if floats := [dtype for dtype in strong if is_float(dtype)]:
        widest = max(floats, key=lambda dtype: dtype.itemsize)
        return Type(FLOAT32 if len(floats) > 1 and is_half(widest) else widest)
    if FLOAT32 in weak:
        return Type(FLOAT32, weak=not strong)
    if not strong or (strong == [BOOL] and INT64 in weak):
        return Type(INT64 if INT64 in weak else BOOL, weak=not strong)
    common = strong[0] if len(strong) == 1 else np.result_type(*map(arithmetic_type, strong))
    return Type(FLOAT32 if is_float(common) else common)


def operand_type(op: str, common: Type) -> Type:
    """The type in which `op` runs on operands whose common type is `common`."""
    accepts, dtype = PRIMITIVES[op].accepts, common.dtype
    if accepts is Accepts.FLOAT and not is_float(dtype):
        return Type(FLOAT32, common.weak)
    if accepts in (Accepts.NUMBER, Accepts.INTEGER) and dtype == BOOL:
        if not common.weak and op in ("sub", "neg"):
            raise DTypeError(f"{op} does not take booleans; use ^ or ~, or cast them first")
        return Type(INT64, weak=True) if common.weak else Type(np.dtype("int8"))
    if accepts in (Accepts.BITS, Accepts.INTEGER) and is_float(dtype):
        raise DTypeError(f"{op} takes {accepts.value}, but an operand is {dtype}")
    return common


def demoted(expr: Expr) -> Expr:
    """Recompute a weak float in float32. Parts that the host evaluates are only rounded."""

    def demote(part: Expr, args: list[Expr]) -> Expr:
        if not isinstance(part, Apply):
            return rounded(part)
        if part.op == "cast":
            return build.cast(args[0], FLOAT32)
        return build.apply(part.op, *map(rounded, args))

    def rounded(part: Expr) -> Expr:
        return build.cast(part, FLOAT32) if part.dtype == FLOAT64 else part

    [result] = rewrite([expr], demote, enter=lambda e: e.dtype == FLOAT64 and not e.is_size)
    return rounded(result)
