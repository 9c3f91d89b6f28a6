"""Constant folding and weight prepacking, in numpy. Results are shared between plans."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jitnet.compiler.interpreter import evaluate_into
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import Apply, Expr, Source, Symbol, Var, const, loads, walk
from jitnet.compiler.ir.graph import Constant
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.renaming import Renaming
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.utils.identity import IdentityKey
from jitnet.utils.memory import aligned_empty, drop_pages

_FOLDED: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def is_constant(expr: Expr, axes: Sequence[Expr]) -> bool:
    """Whether `expr` can be folded over `axes`: it reads only constants, and has no symbols."""
    read = loads(expr)
    if not read or not all(load.source.constant for load in read) or not expr.free <= set(axes):
        return False
    return not any(isinstance(part, Symbol) for part in walk([expr]))


def array_of(source: Source) -> Array:
    """The elements of a constant node."""
    assert isinstance(source, Constant)
    return source.array


def fold_constant(
    axes: Sequence[Expr], body: Expr, read: Callable[[Source], Array] = array_of
) -> Array:
    """Evaluate `body` over `axes` into a row-major array, memoized while any plan holds it.

    `read` must return the same object for the same constant each time.
    """
    names = Renaming()
    names.variables(axis for axis in axes if isinstance(axis, Var))
    key = (*names.exprs([*axes, body]), *(IdentityKey(read(s)) for s in names.buffers))
    array = _FOLDED.get(key)
    if array is None:
        shape = [ShapeEnv(())[build.extent(axis)] for axis in axes]
        array = aligned_empty(shape, body.dtype)
        for part, part_axes, part_body in _peel_clamped(axes, body):
            evaluate_into(part_axes, part_body, read, array[part])
        _FOLDED[key] = array
        for source in names.buffers:
            drop_pages(read(source))
    return array


def _peel_clamped(axes: Sequence[Expr], body: Expr) -> Iterator[tuple[Any, list[Expr], Expr]]:
    """Peel the last iteration off a clamped axis. Yields (output slice, axes, body) for each part.

    The main part is then a strided copy, many times quicker than a gather.
    """
    clamps = (part for part in walk([body]) if isinstance(part, Apply) and part.op == "minimum")
    clamped = {var for clamp in clamps if not clamp.reads for var in clamp.free}
    position = next((n for n, axis in enumerate(axes) if axis in clamped), None)
    if position is None:
        yield ..., list(axes), body
        return
    last = ShapeEnv(())[build.extent(axes[position])] - 1
    for start, stop in ((0, last), (last, last + 1)):
        step = index.variable(const(stop - start))
        [part] = substitute([body], {axes[position]: add(step, start)})
        new_axes = [*axes[:position], step, *axes[position + 1 :]]
        yield (*[slice(None)] * position, slice(start, stop)), new_axes, part
