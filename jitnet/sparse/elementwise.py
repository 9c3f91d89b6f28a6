"""Elementwise ops with a sparse operand. The result is sparse if absent entries stay zero."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import jitnet.lang as jl
from jitnet.eager.jit.dispatch import Op, builtin
from jitnet.eager.ops.convert import TENSOR_LIKE_TYPES
from jitnet.errors import ShapeError
from jitnet.kernels.sparse import values as kernels
from jitnet.kernels.sparse.patterns import Pattern
from jitnet.lang.tracing import untraced
from jitnet.sparse import patterns
from jitnet.sparse.base import SparseBase, check_real, taken
from jitnet.sparse.movement import with_sparse_axes

_NAMES = """
    add sub mul div floordiv mod pow neg abs eq ne lt le gt ge and or xor not shl shr logical_not
    logical_and logical_or logical_xor isnan isinf isfinite isclose sign ceil floor trunc round
    reciprocal square sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan
    arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh minimum maximum fmod arctan2 hypot
    copysign logaddexp heaviside where clip astype full_like relu relu6 leaky_relu elu celu selu
    gelu silu mish sigmoid logsigmoid softplus softsign hardsigmoid hardswish hardtanh threshold
"""
NAMES = frozenset(_NAMES.split())
"""The elementwise ops."""

_sampled = builtin(kernels.sampled, sizes=["dense_shape"])


class _Zero(NamedTuple):
    """Stands for an absent entry among the arguments of an op."""

    dtype: jl.DType


def _call(op: Op, convert: Callable[[Any], Any], args: Any, keywords: dict[str, Any]) -> Any:
    return op(*map(convert, args), **{name: convert(x) for name, x in keywords.items()})


@functools.lru_cache(maxsize=256)
def _gives_zero(op: Op, /, *args: Any, **keywords: Any) -> bool:
    def convert(x: Any) -> Any:
        return np.zeros((), x.dtype) if isinstance(x, _Zero) else x

    with untraced():
        return bool(_call(op, convert, args, keywords | {"device": "reference"}).item() == 0)


def _keeps_zeros(op: Op, args: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Whether the result is zero wherever all sparse operands are absent."""
    for x in *args, *keywords.values():
        if isinstance(x, (*TENSOR_LIKE_TYPES, jl.Scalar)) and not isinstance(x, SparseBase):
            return False
    probe: Any = functools.partial(_gives_zero, op)
    return bool(
        _call(probe, lambda x: _Zero(x.dtype) if isinstance(x, SparseBase) else x, args, keywords)
    )


def _values_at(pattern: Pattern, dense_shape: jl.Shape, x: Any) -> Any:
    """An argument at each entry of `pattern`."""
    if isinstance(x, SparseBase):
        is_same = x._pattern is pattern
        return x._totals() if is_same else taken(x._totals(), patterns.search(x._pattern, pattern))
    if isinstance(x, TENSOR_LIKE_TYPES) and x.ndim:
        check_real(x)
        return _sampled(pattern.points, x, dense_shape)
    return x


def apply(op: Op, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call the elementwise `op`. An absent factor or dividend gives zero, even beside a NaN."""
    sparse = [x for x in (*args, *keywords.values()) if isinstance(x, SparseBase)]
    is_quotient = op._name == "div" and args[0] is sparse[0]
    if not (op._name == "mul" or is_quotient or _keeps_zeros(op, args, keywords)):
        return _call(op, lambda x: x.to_dense() if isinstance(x, SparseBase) else x, args, keywords)
    for x in sparse:
        if x.ndim != sparse[0].ndim or x.shape != sparse[0].shape:
            raise ShapeError(
                f"sparse tensors do not broadcast, and these have the shapes {sparse[0].shape} and "
                f"{x.shape}: call .to_dense() on the smaller"
            )
    depth = max(x.sparse_axes for x in sparse)
    aligned = {id(x): with_sparse_axes(x, depth) for x in sparse}
    own = [x._pattern for x in aligned.values()]
    combine = patterns.intersection if op._name == "mul" else patterns.union
    pattern = own[0] if is_quotient else functools.reduce(combine, own)
    at_entries = functools.partial(_values_at, pattern, sparse[0].shape[depth:])
    totals = _call(op, lambda x: at_entries(aligned.get(id(x), x)), args, keywords)
    return type(sparse[0])(pattern, totals)._with_totals(totals)
