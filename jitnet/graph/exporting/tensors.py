"""Rules for the matmuls, data movement and reductions that have an ONNX node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import FLOAT32, INT16, INT32, INT64, DType, is_float
from jitnet.compiler.ir.expr import Apply, Const, Expr, Load, const
from jitnet.compiler.ir.graph import Compute, source_of
from jitnet.compiler.symbolic.rewriting import inline
from jitnet.graph.exporting import control
from jitnet.graph.exporting.builder import OnnxValue, compute_type, signed_type
from jitnet.graph.exporting.context import Context, Rule, are_static, node_of
from jitnet.graph.exporting.primitives import convert
from jitnet.kernels import contractions, indexing, movement, quantization, reductions, sorting
from jitnet.kernels.utils.axes import Axes, normalize_axes
from jitnet.lang import Value

_UINT8: DType = np.dtype("uint8")
_BYTES = (_UINT8, np.dtype("int8"))


def _floats(ctx: Context, *operands: Value | None) -> list[OnnxValue] | None:
    """The operands in their common compute type; None unless all are floats."""
    given = [x for x in operands if x is not None]
    if not all(is_float(x.dtype) for x in given):
        return None
    wide = max((compute_type(x.dtype) for x in given), key=lambda dtype: dtype.itemsize)
    return [ctx[x].cast(wide) for x in given]


def _matmul(ctx: Context, a: Value, b: Value) -> OnnxValue | None:
    if operands := _floats(ctx, a, b):
        return ctx.graph.node("MatMul", *operands)
    lhs, rhs = _centered_bytes(ctx, a, False), _centered_bytes(ctx, b, b.ndim == 2)
    if lhs is None or rhs is None or lhs[0].dtype != _UINT8:
        return None
    return ctx.graph.node("MatMulInteger", lhs[0], rhs[0], lhs[1], rhs[1], dtype=INT32)


def _centered_bytes(ctx: Context, x: Value, by_column: bool) -> tuple[OnnxValue, OnnxValue] | None:
    """Matches an int32 `x` as an 8-bit tensor minus its zero point, and returns the two."""
    node = node_of(x)
    if not isinstance(node, Compute) or x.dtype != INT32:
        return None
    match node.body:
        case Apply("cast", (Load(Compute(body=Apply("sub")) as short, position),)):
            node = short if position == node.axes and short.dtype == INT16 else node
    match node.body:
        case Apply("sub", (wide, zero)):
            pass
        case wide:
            zero = const(0, INT32)
    if isinstance(wide, Load) and isinstance(source := source_of(wide), Compute):
        wide = inline(source, wide.index, wide.mask)
    if not (isinstance(wide, Apply) and wide.op == "cast" and wide.args[0].dtype in _BYTES):
        return None
    [quantized], columns = wide.args, node.axes[-1:] if by_column and zero.free else ()
    (least, most), (low, high) = jl.limits(quantized.dtype), _bounds(zero)
    if not (least <= low and high <= most and set(ctx.axes_of(zero)) <= set(columns)):
        return None
    point = ctx.expand(ctx.evaluate(zero), columns).cast(quantized.dtype)
    return ctx.expand(ctx.evaluate(quantized), node.axes), point


def _bounds(expr: Expr) -> tuple[float, float]:
    if isinstance(expr, Const):
        return expr.value, expr.value
    return jl.limits(expr.args[0].dtype if isinstance(expr, Apply) and expr.op == "cast" else INT32)


def _linear(ctx: Context, x: Value, weight: Value, bias: Value | None) -> OnnxValue | None:
    if (operands := _floats(ctx, x, weight, bias)) is None:
        return None
    if x.ndim == 2:
        return ctx.graph.node("Gemm", *operands, transB=1)
    y = ctx.graph.node("MatMul", operands[0], ctx.transpose(operands[1], [1, 0]))
    return y if bias is None else y + operands[2]


def _concatenate(ctx: Context, arrays: Sequence[Value], axis: int | None) -> OnnxValue | None:
    if axis is None or any(part.dtype != arrays[0].dtype for part in arrays):
        return None
    return ctx.graph.node("Concat", *(ctx[part] for part in arrays), axis=int(axis))


def _pad(
    ctx: Context, x: Value, pad_width: Any, mode: str, constant_values: Any
) -> OnnxValue | None:
    if mode != "constant" or not (are_static(constant_values) and is_float(x.dtype) and x.ndim):
        return None
    before, after = zip(*movement.pad_widths(pad_width, x.ndim), strict=True)
    if not are_static(*before, *after) or min(before + after) < 0:
        return None
    wide = ctx[x].cast(compute_type(x.dtype))
    return ctx.graph.node("Pad", wide, ctx.vector(before + after), wide.like(constant_values))


def _take_points(
    ctx: Context, x: Value, coordinates: Sequence[Value], axis: int
) -> OnnxValue | None:
    if len(coordinates) != 1:
        return None
    return ctx.graph.node("Gather", ctx[x], ctx[coordinates[0]].cast(INT64), axis=axis)


def _mean(ctx: Context, x: Value, axis: Axes, keepdims: bool) -> OnnxValue | None:
    axes, operands = normalize_axes(axis, x.ndim), _floats(ctx, x)
    if not axes or not operands:
        return None
    dims = ctx.vector(sorted(dim - x.ndim for dim in axes))
    return ctx.graph.node("ReduceMean", *operands, dims, keepdims=int(keepdims))


def _arg_reduce(op: str, ctx: Context, x: Value, axis: Axes, keepdims: bool) -> OnnxValue | None:
    axes = normalize_axes(axis, x.ndim)
    if len(axes) != 1 or x.dtype == "uint64":
        return None
    wide = ctx[x].cast(compute_type(x.dtype))
    settings: dict[str, Any] = {"dtype": INT64, "axis": axes[0], "keepdims": int(keepdims)}
    best = ctx.graph.node(op, wide, **settings)
    if not is_float(x.dtype):
        return best
    is_nan = (~wide.equals(wide)).cast(INT32)  # the first NaN wins, which a runtime may skip
    found = ctx.graph.node("ReduceMax", is_nan, ctx.vector(axes), keepdims=int(keepdims))
    return found.equals(1).select(ctx.graph.node("ArgMax", is_nan, **settings), best)


def _cumsum(ctx: Context, x: Value, axis: int | None, dtype: Any, **order: bool) -> OnnxValue:
    wide = jl.as_dtype(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else INT64
    terms = convert(ctx[x], wide).cast(signed_type(wide))
    if axis is None:
        terms = ctx.graph.node("Reshape", terms, ctx.vector([-1]))
    flags: dict[str, Any] = {name: int(flag) for name, flag in order.items()}
    return ctx.graph.node("CumSum", terms, ctx.graph.integers(axis or 0), **flags)


def _topk(ctx: Context, x: Value, k: int, axis: int, largest: bool) -> list[OnnxValue]:
    positions = control.top_indices(ctx, ctx[x], k, int(axis), bool(largest))
    return [ctx.graph.node("GatherElements", ctx[x], positions, axis=int(axis)), positions]


def _quantize_dynamic(ctx: Context, x: Value) -> list[OnnxValue] | None:
    if x.dtype != FLOAT32:
        return None
    return ctx.graph.results("DynamicQuantizeLinear", [ctx[x]], [_UINT8, FLOAT32, _UINT8])


RULES: dict[Callable[..., Any], Rule] = {
    contractions.matmul: _matmul,
    contractions.linear: _linear,
    movement.concatenate: _concatenate,
    movement.pad: _pad,
    indexing.take_points: _take_points,
    sorting.topk: _topk,
    reductions.mean: _mean,
    reductions.argmax: functools.partial(_arg_reduce, "ArgMax"),
    reductions.argmin: functools.partial(_arg_reduce, "ArgMin"),
    reductions.cumsum: _cumsum,
    quantization.quantize_dynamic: _quantize_dynamic,
}
