"""Ops that no formula for one element can express: scatter, scan, and control flow."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.compiler.ir.dtypes import (
    BOOL,
    INT64,
    arithmetic_type,
    is_float,
    is_half,
    sub_byte_format,
)
from jitnet.compiler.ir.expr import TRUE, ZERO, Carry, Expr, const
from jitnet.compiler.ir.graph import (
    Cond,
    GetResult,
    Loop,
    LoopCarried,
    Node,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
)
from jitnet.compiler.symbolic import bounds_checks, build, index
from jitnet.compiler.symbolic.intervals import LARGEST_SIZE
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.errors import ArgumentError, AxisError, DTypeError, ShapeError
from jitnet.lang.functions import cast, maximum
from jitnet.lang.promotion import Type, promote
from jitnet.lang.reductions import trace_recurrence
from jitnet.lang.scalars import INDEX, Scalar, as_index, as_scalar
from jitnet.lang.shapes import known, known_greatest
from jitnet.lang.states import flatten_state, in_order
from jitnet.lang.tracing import current, trace_error, user_line
from jitnet.lang.values import (
    Value,
    as_value,
    call_with,
    checked,
    computed,
    domain_of,
    node_of,
    out_of_range,
    position_in,
)
from jitnet.utils import pytree

_COMBINE = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum", "set": None}


def normalize_axis(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    if not hasattr(axis, "__index__"):
        raise ArgumentError(f"an axis must be an integer, not {axis!r:.60}")
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of range for {ndim} axes")
    return int(axis) % ndim


def scatter(base: Any, domain: Any, step: Callable[..., Any], combine: str = "add") -> Value:
    """`base`, with the `(index, value)` that `step(*i)` gives for each `i` in `domain` merged in.

    `combine` is "add", "mul", "max", "min" or "set". Updates to one element apply in row-major
    order of `domain`. A third result of `step` is a condition, without which it is skipped.

    The result has the type of `base`, unless that could not hold the updates: floats promote a
    base of integers, and any type promotes one made of Python numbers. Sums and products of
    float16 and bfloat16 accumulate in float32.
    """
    if combine not in _COMBINE:
        raise ArgumentError(f"combine must be one of {', '.join(_COMBINE)}, not {combine!r}")
    base = as_value(base)
    axes, trace = domain_of(domain), current()
    update = call_with(step, axes)
    if not isinstance(update, tuple) or len(update) not in (2, 3):
        raise trace_error("the step of jl.scatter must return (index, value)")
    base = _promoted(base, as_scalar(update[1]))
    dtype = base.dtype
    accumulates = is_half(dtype) and combine in ("add", "mul")
    # A backend sees a sub-byte type only as bytes, which it cannot combine.
    if accumulates or (sub_byte_format(dtype) and combine != "set"):
        base = cast(base, arithmetic_type(dtype))
    position, element = position_in(base, update[0]), as_scalar(update[1])._stored(base.dtype)
    wanted = as_scalar(update[2])._stored(BOOL) if len(update) == 3 else TRUE
    holds = bounds_checks.unproven(position, node_of(base).shape, trace.guards)
    parts = [build.asserted(holds, element, out_of_range(base)), *position]
    parts = [build.apply("where", wanted, part, const(0, part.dtype)) for part in parts]
    element = checked(parts, axes)[0]  # it carries the checks of the index too
    mask, *target = bounds_checks.gather_checks([build.all_of([wanted, holds]), *position])[0]
    op = _COMBINE[combine]
    if base.dtype == BOOL and op is not None:
        op = "maximum" if op in ("add", "maximum") else "minimum"
    update = axes, tuple(target), element, mask, op
    node = Scatter(node_of(base).shape, base.dtype, node_of(base), *update, **trace.place())
    return Value(node) if dtype == base.dtype else cast(Value(node), dtype)


def _promoted(base: Value, update: Scalar) -> Value:
    """`base` in the type of the scatter's result."""
    common = promote([Type(base.dtype), update._type]).dtype
    if common == base.dtype or (is_float(common) and not is_float(update.dtype)):
        return base
    if base._retyped:
        return base._retyped(common)
    return cast(base, common) if is_float(common) and not is_float(base.dtype) else base


def scan(shape: Any, axis: int, init: Any, step: Callable[..., Any], reverse: bool = False) -> Any:
    """The states that `step(state, *index)` goes through along `axis`, starting from `init`.

    A state is a scalar or a tuple of them; the result is a value for each. `init` may also be a
    function of the other axes' indices. With `reverse`, it starts from the far end.
    """
    axes, trace = domain_of(shape), current()
    axis = normalize_axis(axis, len(axes))
    if callable(init):
        init = call_with(init, axes[:axis] + axes[axis + 1 :])
    leaves, structure = flatten_state(init)
    if any(getattr(leaf, "ndim", 0) for leaf in leaves):
        raise trace_error(
            "jl.scan carries only scalars: carry an array with jl.fold, or with jl.unfold to keep "
            "every state"
        )
    at = _flipped(axes, axis) if reverse else axes
    states, initial, yields = trace_recurrence(init, lambda state: call_with(step, at, state))
    carries = tuple(state._expr for state in states if isinstance(state._expr, Carry))
    initial, yields = checked(initial, axes), checked(yields, axes, carries)
    sizes = tuple(map(build.extent, axes))
    node = Scan(sizes, BOOL, axes, axis, carries, tuple(initial), tuple(yields), **trace.place())
    parts = (GetResult(sizes, s.dtype, node, i, **trace.place()) for i, s in enumerate(carries))
    values = (
        computed(axes, Scalar(build.load(x, at)), None) if reverse else Value(x) for x in parts
    )
    results = [cast(value, state.dtype) for value, state in zip(values, states, strict=True)]
    return pytree.unflatten(structure, results)


def _flipped(axes: Sequence[Expr], axis: int) -> tuple[Expr, ...]:
    return tuple(sub(build.extent(i), add(i, 1)) if n == axis else i for n, i in enumerate(axes))


def loop(
    n: Any, state: Any, body: Callable[..., Any], *, proceed: Callable[[Any], Any] | None = None
) -> Any:
    """The state after `n` iterations of `body(k, state)`, which run in native code.

    `n` is an integer, a size or a 0-d value. A state is a value, or a tuple, list or dict of
    them, and keeps its shapes and types. `body` may also take the state alone. The loop ends
    early after an iteration whose new state makes `proceed(state)` false.
    """
    step: Callable[..., Any] = body if _takes_two(body) else lambda _, state: body(state)
    trace, fixed = current(), proceed is None and as_index(n, "a count").is_size
    final = _repeat(n, state, lambda k, state: (step(k, state), ()), proceed)[0]
    if fixed or not trace.leaves or trace.scope is not None:
        return final

    # The VJP stacks each iteration's state, so count the iterations first, then run that many.
    def counting(k: Scalar, pair: tuple[Any, Value]) -> tuple[Any, Any]:
        return (step(k, pair[0]), pair[1] + 1), ()

    if proceed is not None:
        n = _repeat(n, (state, 0), counting, lambda pair: proceed(pair[0]))[0][1]
    count = maximum(as_value(n), 0)
    if trace.is_mapped(node_of(count)):
        return _to_longest(count, state, step)
    return loop(known(count)[0], state, step)


def _to_longest(count: Value, state: Any, step: Callable[..., Any]) -> Any:
    """A `loop` under `vmap` that runs to the greatest `count`. Each example stops at its own."""

    def guarded(k: Scalar, state: Any) -> Any:
        leaves, structure = pytree.flatten(state)
        branches = lambda: pytree.flatten(step(k, state))[0], lambda: leaves
        return pytree.unflatten(structure, cond(as_value(k < count[()]), *branches))

    return loop(maximum(known_greatest(count)[0], 0), state, guarded)


def unfold(n: int, state: Any, body: Callable[[Scalar, Any], tuple[Any, Any]]) -> tuple[Any, Any]:
    """A `loop` whose body returns `(state, outputs)`; the outputs stack along a new first axis."""
    return _repeat(build.extent(domain_of(n)[0]), state, body, None)


def cond(predicate: Value, *branches: Callable[[], Sequence[Value]]) -> list[Value]:
    """What the first of two `branches` returns if the 0-d `predicate` holds, else the second.

    Both are traced, and must agree in shapes and types. Only the one that is taken runs.
    """
    trace, test = current(), node_of(cast(predicate, BOOL))
    scopes, yields = tuple(Scope(ZERO, False, trace.scope) for _ in branches), []
    for scope, branch in zip(scopes, branches, strict=True):
        trace.scope = scope
        try:
            yields.append(tuple(map(node_of, branch())))
        finally:
            trace.scope = scope.parent
    first, second = ([(x.dtype, x.ndim, x.shape) for x in map(Value, own)] for own in yields)
    if first != second:
        raise trace_error("both branches must give the same shapes and types")
    node, place = Cond((), BOOL, test, scopes, tuple(yields), **trace.place()), trace.place()
    return [Value(GetResult(x.shape, x.dtype, node, i, **place)) for i, x in enumerate(yields[0])]


def _takes_two(body: Callable[..., Any]) -> bool:
    parameters = inspect.signature(body).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind != p.KEYWORD_ONLY]
    return len(required) != 1 or required[0].kind == required[0].VAR_POSITIONAL


def _repeat(
    n: Any, state: Any, body: Callable[..., tuple[Any, Any]], proceed: Callable[[Any], Any] | None
) -> tuple[Any, Any]:
    trace = current()
    trips = n if isinstance(n, Expr) else as_index(n, "a count")
    count = trips if trips.is_size else node_of(Scalar(trips))
    leaves, structure = pytree.flatten(state)
    initial = [node_of(leaf) for leaf in leaves]
    exact = trips.is_size and proceed is None
    counter = index.variable(trips if trips.is_size else const(LARGEST_SIZE))
    scope = trace.scope = Scope(counter, exact, trace.scope)
    try:
        carried = [LoopCarried(node.shape, node.dtype, **trace.place()) for node in initial]
        before = pytree.unflatten(structure, map(Value, carried))
        after, outputs = body(Scalar(scope.counter, INDEX), before)
        results, returned = pytree.flatten(in_order(after, structure))
        yields = _like(results, carried)
        if pytree.custom_nodes(returned) != pytree.custom_nodes(structure):
            raise trace_error(
                "a loop's sparse state must keep its pattern, and a complex one its type"
            )
        kept, kept_structure = pytree.flatten(outputs)
        stacked = [node_of(output) for output in kept]
        test = proceed and node_of(cast(cast(as_value(proceed(after)), BOOL), INT64))
    finally:
        trace.scope = scope.parent
    parts = tuple(carried), tuple(initial), tuple(yields)
    node = Loop((), BOOL, scope, count, *parts, test, **trace.place())
    final = [GetResult(n.shape, n.dtype, node, i, **trace.place()) for i, n in enumerate(initial)]
    stacks = [ScanOutput((trips, *n.shape), n.dtype, node, n, **trace.place()) for n in stacked]
    state = pytree.unflatten(structure, map(Value, final))
    return state, pytree.unflatten(kept_structure, map(Value, stacks))


def _like(results: list[Any], carried: list[LoopCarried]) -> list[Node]:
    if len(results) != len(carried):
        raise trace_error(
            f"a loop's body must return {len(carried)} values, as many as it was given"
        )
    values = [as_value(result) for result in results]
    for number, (new, old) in enumerate(zip(values, map(Value, carried), strict=True)):
        if new.ndim != old.ndim or new.shape != old.shape or new.dtype != old.dtype:
            raise (ShapeError if new.dtype == old.dtype else DTypeError)(
                f"a loop's state must keep its shape and type, but item {number} went from "
                f"{old.dtype} {old.shape} to {new.dtype} {new.shape}{user_line()}"
            )
    return [node_of(value) for value in values]
