"""Traced tensors: creating them with `compute`, and loading their elements."""

from __future__ import annotations

import functools
import math
import numbers
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import NoneType
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitnet.compiler.ir.dtypes import (
    FLOAT32,
    Array,
    DType,
    as_dtype,
    is_half,
    part_type,
)
from jitnet.compiler.ir.expr import TRUE, ZERO, Assert, Carry, Expr, Var, const
from jitnet.compiler.ir.graph import Compute, Constant, Input, Node, static_shape
from jitnet.compiler.symbolic import bounds_checks, build, index
from jitnet.compiler.symbolic.rewriting import inline
from jitnet.errors import BoundsError, ShapeError, TraceError
from jitnet.lang import slices
from jitnet.lang.broadcasting import broadcast_index, broadcast_shapes
from jitnet.lang.host_arrays import array_of
from jitnet.lang.promotion import Type, promote
from jitnet.lang.scalars import (
    INDEX,
    Scalar,
    as_index,
    as_scalar,
    from_expr,
    operate,
)
from jitnet.lang.slices import SliceRange
from jitnet.lang.traced import Traced
from jitnet.lang.tracing import ACTIVE, Trace, current, trace_error, user_line
from jitnet.utils import pytree

Shape: TypeAlias = tuple[int, ...]
"""A symbolic size passes for an integer, here and everywhere."""


_MOST_AXES = 64  # as in numpy
_MOST_ELEMENTS = 1 << 59  # the offset of any byte then fits in 64 bits

_NOT_LOCAL = (
    "a tensor cannot depend on an index of the `process` around it: such a local array can only be "
    "indexed, reduced, sorted, or carried by jl.fold or jl.while_loop"
)
_TENSOR_METHODS = (
    "abs", "all", "any", "argmax", "argmin", "argsort", "astype", "clip", "diagonal", "exp",
    "flatten", "log", "max", "mean", "min", "prod", "ravel", "reshape", "softmax", "sqrt",
    "squeeze", "std", "sum", "take", "transpose", "var",
)  # fmt: skip
_FEW_ELEMENTS = 32  # of an array that is computed from a loop's state, and so kept in registers


class Value(Traced):
    """A tensor inside a trace. `x[i, j]` reads one element; operators work on all, broadcasting."""

    __slots__ = (
        "_formula",
        "_is_local",
        "_is_unrolled",
        "_node",
        "_outer",
        "_retyped",
        "_trace",
        "shape",
    )

    _matmul: ClassVar[Callable[[Value, Value], Any]]
    """It is a reduction, and those are built on this class, so they register it here."""

    def __init__(self, node: Node) -> None:
        self._node, self._trace = node, current()
        self._outer: frozenset[Expr] = frozenset()
        """For a local array: the indices and states of the enclosing `process` that it reads."""
        self._is_local = bool(self._trace.processes) and not isinstance(node, Input)
        """Whether it is a local array. It may have no `_outer`: an axis of one has no index."""
        self._formula: Compute | None = None
        """What a read inlines, if anything: its elements before rounding, with their own checks."""
        self._is_unrolled = False
        """Whether it is a local array in registers, over which loops are unrolled."""
        self.shape: Shape = tuple(map(from_expr, node.shape))
        self._retyped: Callable[[DType], Value] | None = None
        """For a value made only of Python numbers and indices: recomputes it in another type."""

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Value:
        """The axes in reverse order."""
        return compute(self.shape[::-1], lambda *position: self[position[::-1]])

    if not typing.TYPE_CHECKING:  # which would then allow any attribute

        def __getattr__(self, name: str) -> NoReturn:
            advice = f": write jn.{name}(x, ...), which takes one" * (name in _TENSOR_METHODS)
            raise AttributeError(f"a traced value has no attribute {name!r}{advice}")

    def __len__(self) -> int:
        if not self.shape:
            raise trace_error("a value with no axes has no len()")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Scalar]:
        if not (self._is_local and self.shape):
            raise trace_error(
                "cannot iterate over a traced value: index it with jl.range, under jl.sum. "
                "In a `process`, a slice such as x[:] can be unpacked"
            )
        return (self[n, ...] if self.ndim > 1 else self[n] for n in range(self.shape[0]))

    def __getitem__(self, position: Any) -> Scalar:
        if slices.has_slices(items := _items(position)):
            return self._sliced(slices.resolve(items, self.shape))  # type: ignore[return-value]
        indices = position_in(self, position)
        holds = bounds_checks.unproven(indices, self._node.shape, self._trace.guards)
        element = self._element(indices, holds)
        if holds is not TRUE:
            element = build.asserted(holds, element, out_of_range(self, items))
        return Scalar(element, Type(self.dtype))

    def _element(self, indices: tuple[Expr, ...], mask: Expr) -> Expr:
        if self._formula is None or ACTIVE.get() is not self._trace:
            return build.load(node_of(self), indices, mask)
        if self._is_unrolled:
            self._trace.unrolled.update(*(i.free for i in indices if not i.reads))
        return inline(self._formula, indices, mask)

    def _sliced(self, items: list[Any]) -> Value:
        def element(*position: Scalar) -> Any:
            own = iter(position)
            at = [(x, next(own) if x is None or isinstance(x, SliceRange) else None) for x in items]
            return self[[x if i is None else x.start + x.step * i for x, i in at if x is not None]]

        shape = (1 if x is None else x.length for x in items if x is None or type(x) is SliceRange)
        return compute(tuple(shape), element)

    def __setitem__(self, position: Any, value: Any) -> NoReturn:
        if self._is_local:
            raise trace_error(
                "a local array cannot be written to: make another, as in "
                "jl.compute(a.shape, lambda k: jl.where(k == index, value, a[k]))"
            )
        raise trace_error("values cannot be written to: return the element, or use jl.scatter")

    def _operate(self, op: str, *operands: Any) -> Self:
        foreign = (pytree.CustomNode, str, NoneType) if op in ("eq", "ne") else pytree.CustomNode
        if any(isinstance(x, foreign) for x in operands):
            return NotImplemented  # type: ignore[no-any-return]
        if any(isinstance(x, complex) for x in operands):
            return Traced._to_complex(self)._operate(op, *operands)  # type: ignore[no-any-return]
        return typing.cast(Self, map_scalars(lambda *scalars: operate(op, *scalars), *operands))

    def __matmul__(self, other: Any) -> Any:
        is_known = isinstance(other, Value | np.ndarray)  # a tensor has its own rule
        return self._matmul(as_value(other)) if is_known else NotImplemented

    def _foreign_ufunc(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and not options:
            return as_value(operands[0]) @ operands[1]
        return super()._foreign_ufunc(ufunc, method, *operands, **options)

    def _traced(self) -> Value:
        return self

    def __repr__(self) -> str:
        return f"<traced {self.dtype} value of shape {self.shape}>"


Operand: TypeAlias = Value | Scalar | float


def _items(position: Any) -> Sequence[Any]:
    return position if isinstance(position, tuple | list) else (position,)


def position_in(x: Value, position: Any) -> tuple[Expr, ...]:
    """`position` as one index expression for each axis of `x`."""
    if slices.has_slices(items := _items(position)):
        raise trace_error("this index names one element, and so takes no slices")
    if len(items) != x.ndim:
        advice = "; a row is x[i, :]" * (0 < len(items) < x.ndim)
        raise ShapeError(
            f"an element of shape {x.shape} needs {x.ndim} indices, not {len(items)}{advice}"
            f"{user_line()}"
        )
    if any(type(item) is Value and item.ndim for item in items):
        raise ShapeError(
            "an index is one integer, and not an array: gather with "
            f"jl.compute(ids.shape, lambda k: x[ids[k]]){user_line()}"
        )
    return tuple(map(as_index, items))


def out_of_range(x: Value, items: Sequence[Any] = ()) -> str:
    """The message for a bad index into `x`, which must hold for any value of a symbolic size."""
    sizes = ", ".join(str(size) if type(size) is int else "?" for size in x.shape)
    origin = current().origin
    where = "" if origin and origin.label is not None else user_line()
    if any(type(item) is int and item < 0 for item in items):
        where = f", since a negative one does not count from the end{where}"
    return f"an index is out of range for shape [{sizes}]{where}"


def as_value(x: Any) -> Value:
    """A value, a tensor, an array or a scalar as a value."""
    if hasattr(x, "_traced"):
        return typing.cast(Value, x._traced())
    if isinstance(x, np.ndarray):
        trace = current()
        owner = x if trace.outside is None else trace.outside.capture(x)
        return Value(trace.capture(owner, x.shape, as_dtype(x.dtype)))
    if isinstance(x, list | tuple):
        if any(type(item) is Scalar and not item._expr.is_size for item in x):
            raise trace_error("a list of traced scalars is not an array: make one with jl.vector")
        return constant(x)
    if isinstance(x, Iterator):
        raise trace_error("only a reduction takes a generator: make an array with jl.compute")
    return compute((), lambda: x)


def node_of(x: Any) -> Node:
    """The graph node of `x`. Raises if `x` is used outside the trace or loop that made it."""
    value = as_value(x)
    scope, trace = value._node.scope, value._trace
    if ACTIVE.get() is not trace or (scope and scope not in trace.scopes()):
        raise trace_error(
            "a traced value was used outside the op or loop that made it: return it, or keep it "
            "in a jn.Variable"
        )
    if value._outer:
        raise trace_error(_NOT_LOCAL)
    return value._node


def constant(data: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """A constant tensor. `data` is copied now, and may be constant-folded and prepacked."""
    return as_constant(array_of(data, dtype))


def as_constant(array: Array) -> Value:
    """A constant that shares `array`, which must never change."""
    return Value(Constant(tuple(map(const, array.shape)), as_dtype(array.dtype), array))


def load(x: Any, index: Any, other: Any = 0) -> Scalar:
    """`x[index]`, or `other` where the index is out of range."""
    x = as_value(x)
    position = position_in(x, index)
    holds = build.inside(position, x._node.shape)
    element = Scalar(x._element(position, holds), Type(x.dtype))
    if x.dtype == bool and isinstance(other, int) and other in (0, 1):
        other = bool(other)
    return operate("where", Scalar(holds), element, other)


def domain_of(shape: Any) -> tuple[Expr, ...]:
    """A new induction variable for each size in `shape`, which is validated."""
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    guards, extents = current().guards, [as_index(size, "a size") for size in sizes]
    if len(extents) > _MOST_AXES:
        raise ShapeError(f"a tensor can have {_MOST_AXES} axes, not {len(extents)}{user_line()}")
    for axis, extent in enumerate(extents):
        if not extent.is_size:
            raise trace_error(f"the size of axis {axis} depends on data or on an index")
        if not guards.decide(index.at_least(extent, 1)):
            if not guards.equal(extent, ZERO):
                raise ShapeError(f"axis {axis} has the size {guards.present[extent]}{user_line()}")
            extents[axis] = ZERO
    if math.prod(guards.present[extent] or 1 for extent in extents) >= _MOST_ELEMENTS:
        present = guards.present.shape(extents)
        raise ShapeError(f"a tensor of shape {present} is too large to hold{user_line()}")
    return tuple(map(index.variable, extents))


def call_with(function: Callable[..., Any], axes: Sequence[Expr], *before: Any) -> Any:
    """Calls an index function on `axes`."""
    trace = current()
    trace.processes += 1
    try:
        return function(*before, *(Scalar(axis, INDEX) for axis in axes))
    except TypeError as error:
        assert error.__traceback__ is not None
        if error.__traceback__.tb_next is not None or isinstance(error, TraceError):
            raise
        raise trace_error(
            f"the shape has {len(axes)} axes, and so as many indices: {error}"
        ) from None
    finally:
        trace.processes -= 1


def checked(roots: Sequence[Expr], axes: Sequence[Expr], bound: Iterable[Expr] = ()) -> list[Expr]:
    """Merge the bounds checks of a node's formulas into one, or raise now if one must fail."""
    trace = current()
    loops = [*axes, *trace.counters()]
    allowed = {*loops, *bound}
    if not all(root.free <= allowed for root in roots):
        raise trace_error(_NOT_LOCAL)
    is_certain = not trace.processes and all(scope.exact for scope in trace.scopes())
    if is_certain and all(_runs(axis, trace) for axis in loops):
        for check in bounds_checks.certain_checks(roots, trace.guards):
            if bounds_checks.must_fail(check.holds, trace.guards):
                prefix = f"in {trace.origin}, " if trace.origin else ""
                raise BoundsError(prefix + check.message)
    (first, *others), holds, message = bounds_checks.gather_checks(roots)
    return [build.asserted(holds, first, message), *others]


def _runs(axis: Expr, trace: Trace) -> bool:
    return not isinstance(axis, Var) or (
        axis.extent.is_size and trace.guards.present[axis.extent] > 0
    )


def compute(shape: Any, process: Callable[..., Any], dtype: DTypeLike | None = None) -> Value:
    """The value whose element at each index of `shape` is `process(*index)`.

    A `process` that returns a tuple gives a tuple of values. Inside another `process`, the result
    is a local array.
    """
    axes = domain_of(shape)
    return typing.cast(Value, _collected(axes, call_with(process, axes), dtype))


def _collected(axes: tuple[Expr, ...], result: Any, dtype: DTypeLike | None) -> Any:
    """The value, or the values, of a `process` that has returned `result`."""
    if isinstance(result, tuple):
        values = (_collected(axes, item, dtype) for item in result)
        return result._make(values) if hasattr(result, "_make") else tuple(values)
    part = None if dtype is None else part_type(dtype)
    if part or (dtype is None and isinstance(result, complex | pytree.CustomNode)):
        number = Traced._to_complex(result).map(_one_element)
        part = part or promote([Type(FLOAT32), number.real._type, number.imag._type]).dtype
        return number.map(lambda element: computed(axes, element, part))
    element = _one_element(result)
    value = computed(axes, element, None if dtype is None else as_dtype(dtype))
    if dtype is None and element._type.weak:
        value._retyped = functools.partial(computed, axes, element)
    return value


def _one_element(result: Any) -> Scalar:
    if hasattr(result, "_traced") and result.ndim:
        raise ShapeError(
            f"a `process` must return one element, and not an array of shape {result.shape}: "
            f"reduce that, or give jl.compute more axes and index it with those{user_line()}"
        )
    return as_scalar(result)


def computed(axes: tuple[Expr, ...], element: Scalar, dtype: DType | None) -> Value:
    """The value that is `element` over `axes`. It is local if that has other free variables."""
    trace, stored, sizes = current(), element._stored(dtype), tuple(map(build.extent, axes))
    outer = stored.free.difference(axes, trace.counters())
    [body] = [stored] if outer else checked([stored], axes)
    body = const(0, body.dtype) if ZERO in sizes else body
    value = Value(Compute(sizes, body.dtype, axes, body, **trace.place()))
    if ZERO in sizes or not (outer or trace.processes):
        return value
    exact = element._expr if dtype is None and is_half(stored.dtype) else stored
    if outer or exact is not body or isinstance(body, Assert):
        value._formula = Compute(sizes, exact.dtype, axes, exact, **trace.place())
    if outer:
        is_small = (shape := static_shape(sizes)) is not None and math.prod(shape) <= _FEW_ELEMENTS
        follows_state = is_small and any(isinstance(x, Carry) for x in outer)
        value._outer, value._is_local = outer, True
        value._is_unrolled = follows_state or not trace.unrolled.isdisjoint(axes)
    return value


def full(shape: Any, value: Any, dtype: DTypeLike | None = None) -> Value:
    """The array whose every element is the scalar `value`."""
    if getattr(value, "ndim", 0):
        raise ShapeError(f"jl.full takes one element, not an array of {value.shape}{user_line()}")
    return compute(shape, lambda *_: value, dtype)


def zeros(shape: Any, dtype: DTypeLike | None = None) -> Value:
    """An array of zeros, which are float32 by default."""
    return full(shape, 0.0, dtype)


def elementwise(function: Callable[..., Any], *operands: Any) -> Value:
    """`function` of the operands' elements, with numpy's broadcasting."""
    parts = [x if _is_scalar(x) else as_value(x) for x in operands]
    shape = broadcast_shapes(*(x.shape for x in parts if isinstance(x, Value)))

    def element(x: Value, index: Sequence[Scalar]) -> Scalar:
        return x[broadcast_index(index, x.shape, shape)]

    def process(*index: Scalar) -> Any:
        return function(*(element(x, index) if isinstance(x, Value) else x for x in parts))

    return compute(shape, process)


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Scalar | numbers.Real | np.generic)


def map_scalars(function: Callable[..., Scalar], *operands: Any) -> Any:
    """Apply `function` to scalars, or elementwise if an operand is a tensor."""
    tensors = [as_value(x) for x in operands if not _is_scalar(x)]
    indexed = any(isinstance(x, Scalar) and not x._expr.is_size for x in operands)
    if any(x.ndim for x in tensors) or (tensors and not indexed):
        return elementwise(function, *operands)
    return function(*(x if _is_scalar(x) else as_value(x)[()] for x in operands))
