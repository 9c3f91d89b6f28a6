"""The serial loops of one element: `jl.fold` and `jl.while_loop`.

Their state is made of scalars and local arrays. Small arrays are carried in registers. Larger ones
are left to `lifted_loops`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jitnet.compiler.ir.dtypes import BOOL, is_float
from jitnet.compiler.ir.expr import (
    ONE,
    UNKNOWN_LENGTH,
    ZERO,
    Carry,
    Expr,
    Fold,
    FoldResult,
    Var,
    While,
    loads,
    serials,
    walk,
)
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.symbolic import bounds_checks, build, while_loops
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.errors import ShapeError
from jitnet.lang import local_arrays, reductions
from jitnet.lang.broadcasting import broadcast_shapes
from jitnet.lang.functions import maximum
from jitnet.lang.lifted_loops import greatest, lifted_loop
from jitnet.lang.promotion import Type
from jitnet.lang.scalars import INDEX, Scalar, as_index, as_scalar
from jitnet.lang.shapes import known_greatest, vector
from jitnet.lang.states import flatten_state, next_leaves
from jitnet.lang.tracing import current, trace_error, user_line
from jitnet.lang.values import Value, as_value, elementwise
from jitnet.utils import pytree

_FEW_ELEMENTS, _MAX_ELEMENTS = 32, 256  # of arrays in registers; if they can be lifted, and if not
_MAX_DIFFERENTIATED = 4  # the gradient of a fold takes a node for each pair of states
_MAX_STEP = 800  # expressions; compile time grows with them


def fold(n: Any, init: Any, step: Callable[[Scalar, Any], Any]) -> Any:
    """Carries a state through `step(k, state)` for `k` in `range(n)`.

    A state is a scalar, a local array, or a tuple of them.
    """
    _check_order("fold(n, init, step)", init, step)
    return _Loop(init, step, count=as_index(n, "a count")).final()


def while_loop(proceed: Callable[[Any], Any], step: Callable[[Any], Any], init: Any) -> Any:
    """Carries a state through `step(state)` while `proceed(state)`, for each element apart."""
    _check_order("while_loop(proceed, step, init)", init, proceed, step)
    return _Loop(init, lambda _, state: step(state), proceed=proceed).final()


def _check_order(call: str, init: Any, *functions: Any) -> None:
    if callable(init) or not all(map(callable, functions)):
        raise trace_error(f"the arguments go in the order jl.{call}")


class _Loop:
    def __init__(
        self,
        init: Any,
        step: Callable[[Scalar, Any], Any],
        count: Expr = UNKNOWN_LENGTH,
        proceed: Callable[[Any], Any] | None = None,
    ) -> None:
        self.step, self.count, self.proceed = step, count, proceed
        leaves, self._structure = flatten_state(init)
        self._first: list[Any] = [as_value(x) if _is_array(x) else as_scalar(x) for x in leaves]
        self._arrays: list[Value] = [x for x in self._first if isinstance(x, Value)]

    def final(self) -> Any:
        """The state at the end."""
        traced = None
        if local_arrays.fits_registers(self._arrays, _FEW_ELEMENTS):
            traced = self._in_registers()
        if traced is None or self._is_better_lifted(traced[0]):
            fits = local_arrays.fits_registers(self._arrays, _MAX_ELEMENTS)
            if (results := self._lifted(is_optional=fits)) is not None:
                return pytree.unflatten(self._structure, results)
            if not fits:
                raise trace_error(
                    "a loop that depends on another's state, or on a range of varying length, can "
                    f"carry only arrays of a fixed size, with at most {_MAX_ELEMENTS} elements"
                )
        folded, states = traced or self._in_registers()
        folded, first = _with_known_lengths(folded), len(folded.states) - len(states)
        return self._packed(
            Scalar(FoldResult(folded, n), state._type) for n, state in enumerate(states, first)
        )

    def _is_better_lifted(self, folded: Fold) -> bool:
        if local_arrays.fits_registers(self._arrays, _MAX_DIFFERENTIATED):
            return False
        return _may_be_differentiated(folded) or sum(x.reads for x in walk([folded])) > _MAX_STEP

    def _lifted(self, is_optional: bool) -> list[Any] | None:
        def step(k: Scalar, leaves: list[Any]) -> list[Any]:
            return self._next(k, pytree.unflatten(self._structure, leaves))

        def proceed(leaves: list[Any]) -> Scalar:
            return self._condition(pytree.unflatten(self._structure, leaves))

        return lifted_loop(self._first, step, proceed if self.proceed else self.count, is_optional)

    def _next(self, k: Scalar, state: Any) -> list[Any]:
        """The leaves of the state after a step, each in the shape of its first value."""
        results = next_leaves(self.step(k, state), self._structure, len(self._first))
        return list(map(_like, results, self._first))

    def _packed(self, scalars: Iterator[Scalar]) -> Any:
        """The state that has these elements."""

        def leaf(like: Any) -> Any:
            if not isinstance(like, Value):
                return next(scalars)
            if not (own := list(itertools.islice(scalars, like.size))):
                return like
            items = [x._to(Type(x.dtype)) for x in own]
            return local_arrays.from_elements(like.shape, items, own[0].dtype)

        return pytree.unflatten(self._structure, map(leaf, self._first))

    def _in_registers(self) -> tuple[Fold, list[Scalar]]:
        counter = Var(next(serials), self.count)
        k = Scalar(ZERO if counter.extent is ONE else counter, INDEX)
        states, initial, updates = reductions.trace_recurrence(
            _scalars(self._first), lambda own: _scalars(self._next(k, self._packed(iter(own))))
        )
        carries = tuple(state._expr for state in states if isinstance(state._expr, Carry))
        if self.proceed is None:
            return Fold(counter, carries, tuple(initial), tuple(updates)), states
        condition = self._condition(self._packed(iter(states)))._expr
        built = while_loops.while_loop(counter, carries, initial, updates, condition)
        return build.started_if(built, current().predicate), states

    def _condition(self, state: Any) -> Scalar:
        assert self.proceed is not None
        return Scalar(as_scalar(self.proceed(state))._stored(BOOL))


def _is_array(x: Any) -> bool:
    return not isinstance(x, Scalar) and bool(getattr(x, "ndim", 0))


def _like(result: Any, first: Any) -> Any:
    """A step's `result`, broadcast to the shape of the state's `first` value."""
    shape, own = getattr(first, "shape", ()), as_value(result).shape if _is_array(result) else ()
    if len(own) > len(shape) or broadcast_shapes(own, shape) != shape:
        raise ShapeError(
            f"a loop's state must keep its shape, but went from {shape} to {own}; start it from "
            f"an array, such as jl.zeros{user_line()}"
        )
    return elementwise(lambda x, _: x, result, first) if shape else as_scalar(result)


def _scalars(leaves: Sequence[Any]) -> list[Scalar]:
    own = (local_arrays.elements(x) if isinstance(x, Value) else [x] for x in leaves)
    return list(itertools.chain(*own))


def _may_be_differentiated(folded: Fold) -> bool:
    has_floats = any(is_float(state.dtype) for state in folded.states)
    return has_floats and current().needs_gradient(map(source_of, loads(folded)))


def _with_known_lengths(folded: Fold) -> Fold:
    """A gradient stores each step of a while loop, so its longest run is counted first."""
    pending = (x for x in walk([folded]) if isinstance(x, While) and not x.is_bounded)
    counters = list(dict.fromkeys(x.counter for x in pending))
    is_outermost = current().scope is None and all(isinstance(x, Var) for x in folded.free)
    if not (counters and is_outermost and _may_be_differentiated(folded)):
        return folded
    [unchecked], *_ = bounds_checks.gather_checks([folded])
    counts = (Scalar(greatest(while_loops.steps_taken(unchecked, x))) for x in counters)
    lengths = known_greatest(vector([maximum(count, 2) for count in counts]))
    pairs = zip(counters, lengths, strict=True)
    [bounded] = rewrite([folded], done={x: Var(x.serial, as_index(n)) for x, n in pairs})
    assert isinstance(bounded, Fold)
    return bounded
