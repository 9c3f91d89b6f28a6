"""The products, movements and reductions of tensors that ONNX has a node for."""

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
from jitnet.graph.exporting import ordered
from jitnet.graph.exporting.builder import Wire, carrier, signed_carrier
from jitnet.graph.exporting.fields import Rule, Writer, are_plain, node_of
from jitnet.graph.exporting.operations import convert
from jitnet.kernels import contractions, indexing, movement, quantization, reductions, sorting
from jitnet.kernels.utils.axes import Axes, normalize_axes
from jitnet.lang import Value

_UINT8: DType = np.dtype("uint8")
_BYTES = (_UINT8, np.dtype("int8"))


def _floats(writer: Writer, *operands: Value | None) -> list[Wire] | None:
    """The operands in the type that they are computed in, if all are floats."""
    given = [x for x in operands if x is not None]
    if not all(is_float(x.dtype) for x in given):
        return None
    wide = max((carrier(x.dtype) for x in given), key=lambda dtype: dtype.itemsize)
    return [writer[x].cast(wide) for x in given]


def _matmul(writer: Writer, a: Value, b: Value) -> Wire | None:
    if operands := _floats(writer, a, b):
        return writer.graph.node("MatMul", *operands)
    left, right = _centered_bytes(writer, a, False), _centered_bytes(writer, b, b.ndim == 2)
    if left is None or right is None or left[0].dtype != _UINT8:
        return None
    return writer.graph.node("MatMulInteger", left[0], right[0], left[1], right[1], dtype=INT32)


def _centered_bytes(writer: Writer, x: Value, by_column: bool) -> tuple[Wire, Wire] | None:
    """An 8-bit tensor and its zero point, if `x` is their difference in int32."""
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
    [narrow], columns = wide.args, node.axes[-1:] if by_column and zero.free else ()
    (least, most), (low, high) = jl.limits(narrow.dtype), _bounds(zero)
    if not (least <= low and high <= most and set(writer.axes_of(zero)) <= set(columns)):
        return None
    point = writer.spread(writer.field(zero), columns).cast(narrow.dtype)
    return writer.spread(writer.field(narrow), node.axes), point


def _bounds(expr: Expr) -> tuple[float, float]:
    if isinstance(expr, Const):
        return expr.value, expr.value
    return jl.limits(expr.args[0].dtype if isinstance(expr, Apply) and expr.op == "cast" else INT32)


def _linear(writer: Writer, x: Value, weight: Value, bias: Value | None) -> Wire | None:
    if (operands := _floats(writer, x, weight, bias)) is None:
        return None
    if x.ndim == 2:
        return writer.graph.node("Gemm", *operands, transB=1)
    y = writer.graph.node("MatMul", operands[0], writer.transpose(operands[1], [1, 0]))
    return y if bias is None else y + operands[2]


def _concatenate(writer: Writer, arrays: Sequence[Value], axis: int | None) -> Wire | None:
    if axis is None or any(part.dtype != arrays[0].dtype for part in arrays):
        return None
    return writer.graph.node("Concat", *(writer[part] for part in arrays), axis=int(axis))


def _pad(writer: Writer, x: Value, pad_width: Any, mode: str, constant_values: Any) -> Wire | None:
    if mode != "constant" or not (are_plain(constant_values) and is_float(x.dtype) and x.ndim):
        return None
    before, after = zip(*movement.pad_widths(pad_width, x.ndim), strict=True)
    if not are_plain(*before, *after) or min(before + after) < 0:
        return None
    wide = writer[x].cast(carrier(x.dtype))
    return writer.graph.node("Pad", wide, writer.vector(before + after), wide.like(constant_values))


def _take_points(writer: Writer, x: Value, coordinates: Sequence[Value], axis: int) -> Wire | None:
    if len(coordinates) != 1:
        return None
    return writer.graph.node("Gather", writer[x], writer[coordinates[0]].cast(INT64), axis=axis)


def _mean(writer: Writer, x: Value, axis: Axes, keepdims: bool) -> Wire | None:
    axes, operands = normalize_axes(axis, x.ndim), _floats(writer, x)
    if not axes or not operands:
        return None
    places = writer.vector(sorted(place - x.ndim for place in axes))
    return writer.graph.node("ReduceMean", *operands, places, keepdims=int(keepdims))


def _position(op: str, writer: Writer, x: Value, axis: Axes, keepdims: bool) -> Wire | None:
    axes = normalize_axes(axis, x.ndim)
    if len(axes) != 1 or x.dtype == "uint64":
        return None
    wide = writer[x].cast(carrier(x.dtype))
    settings: dict[str, Any] = {"dtype": INT64, "axis": axes[0], "keepdims": int(keepdims)}
    best = writer.graph.node(op, wide, **settings)
    if not is_float(x.dtype):
        return best
    is_nan = (~wide.equals(wide)).cast(INT32)  # the first NaN wins, which a runtime may skip
    found = writer.graph.node("ReduceMax", is_nan, writer.vector(axes), keepdims=int(keepdims))
    return found.equals(1).select(writer.graph.node("ArgMax", is_nan, **settings), best)


def _cumsum(writer: Writer, x: Value, axis: int | None, dtype: Any, **order: bool) -> Wire:
    total = jl.as_dtype(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else INT64
    terms = convert(writer[x], total).cast(signed_carrier(total))
    if axis is None:
        terms = writer.graph.node("Reshape", terms, writer.vector([-1]))
    flags: dict[str, Any] = {name: int(flag) for name, flag in order.items()}
    return writer.graph.node("CumSum", terms, writer.graph.integers(axis or 0), **flags)


def _topk(writer: Writer, x: Value, k: int, axis: int, largest: bool) -> list[Wire]:
    positions = ordered.best_positions(writer, writer[x], k, int(axis), bool(largest))
    return [writer.graph.node("GatherElements", writer[x], positions, axis=int(axis)), positions]


def _quantize_dynamic(writer: Writer, x: Value) -> list[Wire] | None:
    if x.dtype != FLOAT32:
        return None
    return writer.graph.results("DynamicQuantizeLinear", [writer[x]], [_UINT8, FLOAT32, _UINT8])


RULES: dict[Callable[..., Any], Rule] = {
    contractions.matmul: _matmul,
    contractions.linear: _linear,
    movement.concatenate: _concatenate,
    movement.pad: _pad,
    indexing.take_points: _take_points,
    sorting.topk: _topk,
    reductions.mean: _mean,
    reductions.argmax: functools.partial(_position, "ArgMax"),
    reductions.argmin: functools.partial(_position, "ArgMin"),
    reductions.cumsum: _cumsum,
    quantization.quantize_dynamic: _quantize_dynamic,
}
