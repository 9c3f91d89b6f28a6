"""Evaluates expressions in numpy, for constant folding and the `reference` device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT64, INT64, Array, DType, is_float
from jitnet.compiler.ir.expr import (
    TRUE,
    Apply,
    Assert,
    Expr,
    Fold,
    FoldResult,
    Load,
    Poly,
    Reduce,
    Source,
    Var,
    While,
    loads,
    walk,
)
from jitnet.compiler.ir.primitives import PRIMITIVES, calculate, identity
from jitnet.compiler.symbolic import polynomials
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.errors import BoundsError

_SLICE = 1 << 18  # elements that are evaluated at once
_LARGEST_GRID = 1 << 22  # a larger reduction takes its outer variables a few steps at a time


@dataclass(frozen=True)
class Interpreter:
    """Evaluates expressions over a grid of indices. Each variable adds a leading numpy axis."""

    read: Callable[[Source], Array]
    sizes: ShapeEnv
    bound: Mapping[Expr, Array]
    grid: tuple[int, ...] = ()
    active: Array | bool = True
    """The mask of grid points that are still inside their ragged loops."""

    def over(self, axes: Sequence[Expr]) -> Interpreter:
        """An interpreter whose grid has `axes` in front."""
        inner = self
        for axis in reversed(axes):
            length = int(self.value(axis.extent)) if isinstance(axis, Var) else 1
            positions = np.arange(max(length, 0)).reshape(-1, *[1] * len(inner.grid))
            inner = inner.given({axis: positions}) if isinstance(axis, Var) else inner
            inner = replace(inner, grid=(len(positions), *inner.grid))
        return inner

    def given(self, values: Mapping[Expr, Array]) -> Interpreter:
        """An interpreter with `values` bound as well."""
        return replace(self, bound={**self.bound, **values})

    def value(self, expr: Expr) -> Array:
        """`expr` over the grid, with length one along the axes that it ignores."""
        return self.values([expr])[0]

    def values(self, roots: Sequence[Expr]) -> list[Array]:
        """Evaluate several expressions, sharing common subexpressions."""
        known = dict(self.bound)
        folds: dict[Expr, list[Array]] = {}
        for expr in walk(roots, self._parts):
            if isinstance(expr, Fold):
                folds[expr] = self._fold(expr)
            elif isinstance(expr, FoldResult):
                known[expr] = folds[expr.fold][expr.position]
            elif expr not in known:
                known[expr] = self._step(expr, [known[part] for part in self._parts(expr)])
        return [known[root] for root in roots]

    def _parts(self, expr: Expr) -> Iterable[Expr]:
        opaque = expr.is_size or isinstance(expr, Var | Reduce | Fold)
        return () if opaque or (isinstance(expr, Load) and self._is_strided(expr)) else expr.args

    def _step(self, expr: Expr, args: list[Array]) -> Array:
        match expr:
            case _ if expr.is_size:
                return np.asarray(self.sizes[expr], expr.dtype)
            case Poly(terms):
                values = dict(zip(expr.args, args, strict=True))
                with np.errstate(over="ignore"):
                    parts = (math.prod(map(values.__getitem__, m), start=k) for m, k in terms)
                    return np.asarray(sum(parts), INT64)
            case Apply(op, _, dtype):  # on strided views, numpy may put a tiny axis innermost
                return calculate(op, [np.asarray(x, order="C") for x in args], dtype)
            case Load():
                return self._gather(self._array(expr), args) if args else self._strided(expr)
            case Reduce():
                return self._reduce(expr)
            case Assert(message=message):
                if not np.all(args[0] | np.logical_not(self.active)):
                    raise BoundsError(message)
                return args[1]
        raise AssertionError(expr)

    def _array(self, load: Load) -> Array:
        array = self.read(load.source).view(load.dtype)  # a kernel reads sub-byte types as bytes
        return array if array.ndim == len(load.index) else array.reshape(-1)

    def _gather(self, array: Array, args: list[Array]) -> Array:
        *position, mask = args
        mask = mask & self.active
        if np.all(mask) and array.size and np.size(mask):
            return np.asarray(array[tuple(position)])
        if not np.any(mask):
            return np.zeros((), array.dtype)
        found = array[tuple(np.where(mask, i, 0) for i in position)]
        return np.where(mask, found, np.zeros((), array.dtype))

    def _is_strided(self, load: Load) -> bool:
        if load.mask is not TRUE or self.active is not True or 0 in self.grid:
            return False
        steps = (polynomials.stride(i, var) for i in load.index for var in i.free)
        affine = all(step is not None and step.is_size for step in steps)
        return affine and not any(i.reads for i in load.index)

    def _strided(self, load: Load) -> Array:
        """An affine load as a strided view, which is far quicker than a gather."""
        array = self._array(load)
        corner = Interpreter(self.read, self.sizes, {v: self.bound[v].flat[0] for v in load.free})
        origin: Any = (*(slice(int(i), None) for i in corner.values(load.index)), ...)
        start = array[origin]
        shape, strides = [1] * len(self.grid), [0] * len(self.grid)
        for var in load.free:
            if (positions := self.bound[var]).size > 1:
                steps = (self.sizes[polynomials.stride(i, var) or TRUE] for i in load.index)
                shape[-positions.ndim] = positions.size
                strides[-positions.ndim] = sum(map(int.__mul__, steps, array.strides))
        raw = start.view(f"u{array.itemsize}")  # as_strided knows numpy's own dtypes alone
        view: Array = np.lib.stride_tricks.as_strided(raw, shape, strides, writeable=False)
        return view.view(array.dtype)

    def _steps(self, var: Var) -> Iterable[Interpreter]:
        """One interpreter for each value that `var` takes anywhere on the grid."""
        extent = self.value(var.extent)
        for step in range(int(np.max(np.where(self.active, extent, 0), initial=0))):
            active = self.active if np.all(step < extent) else self.active & (step < extent)
            yield replace(self.given({var: np.asarray(step)}), active=active)

    def _reduce(self, expr: Reduce) -> Array:
        wide = FLOAT64 if is_float(expr.dtype) else expr.dtype
        return self._combine(expr, expr.over, wide).astype(expr.dtype)

    def _combine(self, expr: Reduce, over: tuple[Var, ...], wide: DType) -> Array:
        combine = PRIMITIVES[expr.op].impl
        result = np.asarray(identity(expr.op, expr.dtype), wide)
        with np.errstate(all="ignore"):
            if self._fits_at_once(expr, over):
                return self.over(over)._reduce_leading(expr, len(over), result)
            outer, count = self._hoisted(expr.body, over), _SLICE // max(self._grid_size(expr), 1)
            if count > 1 and len(over) == 1 and over[0].extent.is_size:
                parts = (x._reduce_leading(expr, 1, result) for x in outer._slices(over[0], count))
                return functools.reduce(combine, parts)
            for inner in outer._steps(over[0]):
                part = inner._combine(expr, over[1:], wide)
                result = np.where(inner.active, combine(result, part), result)
        return result

    def _reduce_leading(self, expr: Reduce, count: int, initial: Array) -> Array:
        """Reduce the body of `expr` along the first `count` axes of the grid."""
        body, combine = self.value(expr.body), PRIMITIVES[expr.op].impl
        rest = (1,) * (len(self.grid) - body.ndim) + body.shape
        body = np.broadcast_to(body, self.grid[:count] + rest[count:])
        return np.asarray(combine.reduce(body, tuple(range(count)), initial.dtype, initial=initial))  # type: ignore[attr-defined]

    def _slices(self, var: Var, count: int) -> Iterable[Interpreter]:
        """Interpreters that cover `var` in chunks of `count`, each as a new leading axis."""
        full = self.over([var])
        for start in range(0, full.grid[0], count):
            positions = full.bound[var][start : start + count]
            yield replace(full.given({var: positions}), grid=(len(positions), *self.grid))

    def _hoisted(self, body: Expr, over: tuple[Var, ...]) -> Interpreter:
        """An interpreter with the reductions in `body` that are invariant in `over` precomputed."""
        if not all(var.extent.is_size and self.sizes[var.extent] > 0 for var in over):
            return self
        inner = (part for part in walk([body], self._parts) if isinstance(part, Reduce))
        invariant = [part for part in inner if part.free.isdisjoint(over)]
        return self.given(dict(zip(invariant, self.values(invariant), strict=True)))

    def _fits_at_once(self, expr: Reduce, over: tuple[Var, ...]) -> bool:
        if not all(var.extent.is_size for var in over):
            return False
        size, steps = self._grid_size(expr), math.prod(self.sizes[var.extent] for var in over)
        return not over or size * steps <= _LARGEST_GRID or (len(over) == 1 and size < 64)

    def _grid_size(self, expr: Expr) -> int:
        spanned = [self.active, *(self.bound[var] for var in expr.free)]
        return math.prod(np.broadcast_shapes(*map(np.shape, spanned)))

    def _fold(self, fold: Fold) -> list[Array]:
        states = self.values(fold.initial)
        while isinstance(fold, While) and np.any(active := self.active & states[0]):
            current = replace(
                self.given(dict(zip(fold.states, states, strict=True))), active=active
            )
            states = current.values(fold.yields)
        for inner in () if isinstance(fold, While) else self._steps(fold.counter):
            current = inner.given(dict(zip(fold.states, states, strict=True)))
            pairs = zip(current.values(fold.yields), states, strict=True)
            states = [np.where(inner.active, new, old) for new, old in pairs]
        return states


def evaluate_into(
    axes: Sequence[Expr], body: Expr, read: Callable[[Source], Array], into: Array
) -> None:
    """Write `body` at each value of the static `axes` to `into`, in cache-sized chunks."""
    full = Interpreter(read, ShapeEnv(()), {}).over(axes)
    largest = max(loads(body), key=lambda load: read(load.source).size, default=body)
    cuts = (n for n, axis in enumerate(axes) if axis in largest.free and into.shape[n] > 1)
    if into.size <= _SLICE or (cut := next(cuts, None)) is None:
        into[...] = full.value(body)
        return
    np.empty(32 * _SLICE, np.uint8)  # glibc keeps as much as it has seen freed: no page faults
    step = max(_SLICE * into.shape[cut] // into.size, 1)
    for start in range(0, into.shape[cut], step):
        part = into[(*[slice(None)] * cut, slice(start, start + step))]
        positions = full.bound[axes[cut]][start : start + step]
        part[...] = replace(full.given({axes[cut]: positions}), grid=part.shape).value(body)
