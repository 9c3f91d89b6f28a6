"""Views, copies, padding and concatenation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import diagonals, movement
from jitnet.kernels.utils.axes import always_equal, replaced
from jitnet.lang import DType, Scalar, Value
from jitnet.torch.ops.registry import convert_all, converts
from jitnet.torch.vjp import vjp

_TO_THE_END = (1 << 63) - 1


def _span(x: Value, axis: int, start: Any, end: Any, step: int) -> tuple[int, Any]:
    axis = jl.normalize_axis(axis, x.ndim)
    end = None if type(end) is int and end == _TO_THE_END else end
    return axis, jl.resolve_slice(slice(start, end, step), x.shape[axis])


@converts("slice.Tensor")
def sliced(x: Value, *bounds: Any) -> Value:
    axis, span = _span(x, *bounds)
    return jl.compute(
        replaced(x.shape, axis, span.length),
        lambda *i: x[replaced(i, axis, span.start + span.step * i[axis])],
    )


@converts("slice_scatter")
def slice_scatter(x: Value, part: Value, *bounds: Any) -> Value:
    axis, span = _span(x, *bounds)

    def process(*i: Scalar) -> Any:
        at, phase = divmod(i[axis] - span.start, span.step)
        is_inside = (at >= 0) & (at < span.length) & (phase == 0)
        return jl.where(is_inside, jl.cast(jl.load(part, replaced(i, axis, at)), x.dtype), x[i])

    return jl.compute(x.shape, process)


@converts("diagonal_scatter")
def diagonal_scatter(x: Value, part: Value, offset: int, *dims: int) -> Value:
    first, second = (jl.normalize_axis(axis, x.ndim) for axis in dims)

    def process(*i: Scalar) -> Scalar:
        others = (at for axis, at in enumerate(i) if axis not in (first, second))
        element = jl.load(part, (*others, i[first if offset >= 0 else second]))
        return jl.where(i[second] - i[first] == offset, jl.cast(element, x.dtype), x[i])

    return jl.compute(x.shape, process)


@converts("select.int")
def select(x: Value, axis: int, index: int) -> Value:
    axis = jl.normalize_axis(axis, x.ndim)
    index = index + x.shape[axis] if index < 0 else index
    return jl.compute(replaced(x.shape, axis), lambda *i: x[*i[:axis], index, *i[axis:]])


@converts("expand")
def expand(x: Value, sizes: Sequence[int]) -> Value:
    own = (*[1] * (len(sizes) - x.ndim), *x.shape)
    pairs = zip(sizes, own, strict=True)
    return movement.broadcast_to(x, [old if always_equal(new, -1) else new for new, old in pairs])


@converts("squeeze squeeze.dim squeeze.dims")
def squeeze(x: Value, dims: Any = None) -> Value:
    """An axis that is longer than one stays."""
    axes = range(x.ndim) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    return movement.squeeze(x, [axis for axis in axes if x.shape[axis] == 1]) if x.ndim else x


@converts("unfold", when=lambda args: args["self"].ndim)
def unfold(x: Value, axis: int, size: int, step: int) -> Value:
    axis = jl.normalize_axis(axis, x.ndim)
    shape = (*replaced(x.shape, axis, (x.shape[axis] - size) // step + 1), size)
    return jl.compute(shape, lambda *i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


@converts("split.Tensor")
def split(x: Value, size: int, axis: int) -> Sequence[Value]:
    length = x.shape[axis]
    whole = max(int((length + size - 1) // size) - 1, 0) if size else 0
    return movement.split_sizes(x, [*[size] * whole, length - size * whole], axis)


@converts("cat")
def cat(parts: Sequence[Value], axis: int, *, dtype: DType) -> Value:
    """An empty vector may be joined with anything."""
    kept = [x for x in parts if x.ndim != 1 or not always_equal(x.shape[0], 0)] or parts
    return movement.concatenate([jl.cast(x, dtype) for x in kept], axis)


def _pad(x: Value, widths: Sequence[int], mode: str, value: Any = 0) -> Value:
    """torch lists the widths from the last axis backwards."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True)][::-1]
    return movement.pad(x, [*[(0, 0)] * (x.ndim - len(pairs)), *pairs], mode, value)


def _convert_padding(name: str, mode: str) -> None:
    def only_grows(args: dict[str, Any]) -> bool:
        return all(width >= 0 for width in args["padding"])

    def backward(grad: Value, x: Value, widths: Sequence[int]) -> Value:
        return vjp(lambda x: _pad(x, widths, mode), [x], [grad])[0]

    for rank in 1, 2, 3:
        converts(f"{name}_pad{rank}d", only_grows)(lambda x, widths: _pad(x, widths, mode))
        converts(f"{name}_pad{rank}d_backward", only_grows)(backward)


_convert_padding("reflection", "reflect")
_convert_padding("replication", "edge")
converts("view.dtype", lambda args: args["self"].dtype.itemsize == args["dtype"].itemsize)(
    lambda x, _, *, dtype: jl.bitcast(x, dtype)
)
convert_all(
    {
        "alias clone lift_fresh_copy _to_copy prims::convert_element_type": lambda x, *_: x,
        "copy": lambda x, source, _: movement.broadcast_to(source, x.shape),
        "view _unsafe_view": movement.reshape,
        "permute": movement.transpose,
        "t": lambda x: movement.transpose(x),
        "transpose.int": lambda x, a, b: movement.swapaxes(x, a, b) if x.ndim else x,
        "unsqueeze": movement.expand_dims,
        "split_with_sizes": movement.split_sizes,
        "unbind.int": movement.unstack,
        "repeat": movement.tile,
        "flip": lambda x, axes: movement.flip(x, axes) if x.ndim else x,
        "roll": lambda x, shifts, axes: movement.roll(
            x, shifts if axes else shifts[0], axes or None
        ),
        "constant_pad_nd": lambda x, widths, value: _pad(
            x, widths, "constant", jl.cast(value, x.dtype)
        ),
        "diagonal": diagonals.diagonal,
        "tril": diagonals.tril,
        "triu": diagonals.triu,
    }
)
