"""Public creation, movement, indexing and reduction ops, with numpy's names."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.eager.base import TensorBase
from jitnet.eager.ops.convert import (
    TENSOR_LIKE_TYPES,
    as_operand,
    as_setting,
    as_tensor_like,
    operation,
)
from jitnet.errors import ArgumentError
from jitnet.kernels import (
    binning,
    contractions,
    creation,
    diagonals,
    differences,
    dynamic_shapes,
    indexing,
    movement,
    reductions,
    sorting,
)
from jitnet.kernels.utils import shapes
from jitnet.kernels.utils.axes import Axes, integers

Sizes = int | Sequence[int]


def _creation(kernel: Callable[..., Any], *sizes: str) -> Callable[..., Any]:
    """Wrap a creation op, and add `device` to its signature since no operand supplies one."""
    public: Any = operation(kernel, *sizes)
    signature = inspect.signature(kernel)
    device = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default="cpu")
    public.__signature__ = signature.replace(parameters=[*signature.parameters.values(), device])
    return public  # type: ignore[no-any-return]


full = _creation(creation.full, "shape")
full_like = operation(creation.full_like)
linspace = _creation(creation.linspace, "num")
eye = _creation(creation.eye, "N", "M")
_progression = operation(creation.progression, "length")
_grid_coordinates = operation(creation.grid_coordinates, "shape")

transpose = operation(movement.transpose)
swapaxes = operation(movement.swapaxes)
moveaxis = operation(movement.moveaxis)
broadcast_to = operation(movement.broadcast_to, "shape")
concatenate = operation(movement.concatenate)
stack = operation(movement.stack)
split = operation(movement.split, "indices_or_sections")
unstack = operation(movement.unstack)
pad = operation(movement.pad, "pad_width")
tile = operation(movement.tile, "reps")
repeat = operation(movement.repeat, "repeats")
flip = operation(movement.flip)
_roll = operation(movement.roll, "shift")
_reshape = operation(movement.reshape, "shape")

tril = operation(diagonals.tril)
triu = operation(diagonals.triu)
diag = operation(diagonals.diag)
diagonal = operation(diagonals.diagonal)

take = operation(indexing.take)
take_along_axis = operation(indexing.take_along_axis)
gather = operation(indexing.gather)
gather_nd = operation(indexing.gather_nd)
scatter = operation(indexing.scatter)
scatter_nd = operation(indexing.scatter_nd)
segment_sum = operation(indexing.segment_sum, "count")
sort = operation(sorting.sort)
argsort = operation(sorting.argsort)
topk = operation(sorting.topk, "k")
searchsorted = operation(binning.searchsorted)
bincount = operation(binning.bincount, "minlength")

nonzero = operation(dynamic_shapes.nonzero)
flatnonzero = operation(dynamic_shapes.flatnonzero)
argwhere = operation(dynamic_shapes.argwhere)
compress = operation(dynamic_shapes.compress)
unique = operation(dynamic_shapes.unique)

sum = operation(reductions.sum)
prod = operation(reductions.prod)
mean = operation(reductions.mean)
var = operation(reductions.var)
std = operation(reductions.std)
max = amax = operation(reductions.amax)
min = amin = operation(reductions.amin)
any = operation(reductions.any)
all = operation(reductions.all)
argmax = operation(reductions.argmax)
argmin = operation(reductions.argmin)
count_nonzero = operation(reductions.count_nonzero)
logsumexp = operation(reductions.logsumexp)
cumsum = operation(reductions.cumsum)
cumprod = operation(reductions.cumprod)
logcumsumexp = operation(reductions.logcumsumexp)
diff = operation(differences.diff)

matmul = operation(contractions.matmul)
tensordot = operation(contractions.tensordot)
_einsum = operation(contractions.einsum)


def einsum(subscripts: str, *operands: Any) -> Any:
    """Einstein summation, as in numpy."""
    return _einsum(subscripts, *map(as_tensor_like, operands))


def zeros(shape: Sizes, dtype: DTypeLike | None = None, device: str = "cpu") -> Any:
    """Zeros, in float32 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Sizes, dtype: DTypeLike | None = None, device: str = "cpu") -> Any:
    """Ones, in float32 by default."""
    return full(shape, 1.0, dtype, device=device)


def zeros_like(x: Any, dtype: DTypeLike | None = None) -> Any:
    """Zeros with the shape, the device and by default the dtype of `x`."""
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: DTypeLike | None = None) -> Any:
    """Ones with the shape, the device and by default the dtype of `x`."""
    return full_like(x, 1, dtype)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str = "cpu",
) -> Any:
    """The numbers in [start, stop) that are `step` apart. With one argument, in [0, start)."""
    given = (0, start, step) if stop is None else (start, stop, step)
    bounds = [as_setting(as_operand(x)) for x in given]
    if dtype is None:
        dtype = int if builtins.all(isinstance(x, int | jl.Size) for x in bounds) else float
    return _progression(creation.steps_between(*bounds), bounds[0], bounds[2], dtype, device=device)


def meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    """For each vector of coordinates, its value at every point of the grid that they span.

    With `indexing="ij"`, vector k runs along axis k; "xy" exchanges the first two. If `sparse`,
    the other axes have one element. The vectors may also be given as one list of tensors.
    """
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    is_list = len(xi) == 1 and isinstance(xi[0], list | tuple) and len(xi[0]) > 0
    if is_list and isinstance(xi[0][0], TENSOR_LIKE_TYPES):
        xi = xi[0]
    vectors, axes = list(map(as_tensor_like, xi)), list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    device = next((x.device for x in vectors if isinstance(x, TensorBase)), "cpu")

    def grid(x: Any, axis: int) -> Any:
        shape = [1 if sparse and k != axis else vectors[n].size for k, n in enumerate(axes)]
        return _grid_coordinates(x, shape, axis, device=device)

    return tuple(map(grid, vectors, axes))


def reshape(x: Any, shape: Sizes) -> Any:
    """The same elements in row-major order, in another shape. One size may be -1."""
    if isinstance(x, TensorBase):
        view = x._reshaped(shapes.resolve_shape(x.shape, as_setting(shape)))
        if view is not None:
            return view
    return _reshape(x, shape)


def ravel(x: Any) -> Any:
    """`x` flattened to one axis."""
    return flatten(x)


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    """`x` with the axes from `start_dim` to `end_dim`, inclusive, merged into one."""
    x = as_tensor_like(x)
    return reshape(x, shapes.flattened_shape(x.shape, start_dim, end_dim))


def squeeze(x: Any, axis: Axes = None) -> Any:
    """Remove the given axes of size 1, or by default all of them."""
    x = as_tensor_like(x)
    return reshape(x, tuple(x.shape[k] for k in shapes.surviving_axes(x.shape, axis)))


def expand_dims(x: Any, axis: Sizes) -> Any:
    """Insert axes of size 1 at the positions `axis` of the result."""
    x = as_tensor_like(x)
    return reshape(x, shapes.expanded_shape(x.shape, axis))


def roll(x: Any, shift: Sizes, axis: Axes = None) -> Any:
    """Shift `x` cyclically along `axis`. With no axis, the flattened elements are shifted."""
    x = as_tensor_like(x)
    # Only a non-negative shift can be a symbolic size. Every axis length divides `x.size`.
    return _roll(x, tuple(n % (x.size or 1) for n in integers(shift, "shift")), axis)
