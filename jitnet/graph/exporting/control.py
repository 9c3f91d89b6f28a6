"""Translating loops, scans and folds to Loop, scatters to ScatterElements, and sorts to TopK."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from jitnet.compiler.ir.dtypes import BOOL, FLOAT64, INT32, INT64, is_float
from jitnet.compiler.ir.expr import ZERO, Apply, Expr, Fold, Var, While, const, loads
from jitnet.compiler.ir.graph import Compute, Loop, Node, Scan, Scatter, Sort
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.intervals import LARGEST_SIZE
from jitnet.compiler.symbolic.polynomials import product
from jitnet.graph.exporting.builder import (
    Inexpressible,
    OnnxValue,
    compute_type,
    declared,
    signed_type,
)
from jitnet.graph.exporting.context import Axes, Broadcast, Context
from jitnet.graph.exporting.reductions import is_ragged, masked, padded_var

Body: TypeAlias = Callable[[list[OnnxValue]], tuple[OnnxValue | None, list[OnnxValue]]]
"""A loop body: maps the carries to the condition, and to the next carries and scan outputs."""

_REDUCTIONS = {None: "none", "add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}


def _emit_loop(
    ctx: Context, counter: Expr, count: OnnxValue, initial: Sequence[OnnxValue], step: Body
) -> list[OnnxValue]:
    """Emits a Loop node. Returns the final carries, followed by the scan outputs."""
    graph = ctx.graph
    with ctx.nested():
        number, running = graph.fresh("iteration", INT64), graph.fresh("condition", BOOL)
        states = [graph.fresh("state", value.dtype) for value in initial]
        if counter is not ZERO:
            ctx.bound[counter] = Broadcast(number)
        condition, results = step(states)
        given = [condition or running, *results]
        inputs = [declared(number, ()), declared(running, ()), *map(declared, states)]
        outputs = [declared(graph.fresh("next", value.dtype)) for value in given]
        body = graph.finish(inputs, outputs, given)
    operands = [count, graph.constant(True), *initial]
    return graph.results("Loop", operands, [value.dtype for value in results], body=body)


def loop(ctx: Context, node: Loop, stacked: Sequence[Node]) -> list[OnnxValue]:
    """Translates a tensor loop. Returns the final carries, followed by the stacks of `stacked`."""

    def step(states: list[OnnxValue]) -> tuple[OnnxValue | None, list[OnnxValue]]:
        ctx.values.update(zip(node.carried, states, strict=True))
        condition = None if node.condition is None else ctx.value(node.condition).cast(BOOL)
        return condition, [ctx.value(result) for result in (*node.yields, *stacked)]

    count = ctx.value(node.count) if isinstance(node.count, Node) else ctx.scalar(node.count)
    return _emit_loop(ctx, node.body.counter, count, list(map(ctx.value, node.initial)), step)


def _recurrence(
    ctx: Context, recurrence: Fold | Scan, counter: Expr, axes: Axes, copies: int
) -> list[OnnxValue]:
    """Emits a scalar recurrence along `counter`, vectorized over `axes`."""

    def vectorized(exprs: Sequence[Expr]) -> list[OnnxValue]:
        return [ctx.expand(ctx.evaluate(expr), axes) for expr in exprs]

    def step(values: list[OnnxValue]) -> tuple[OnnxValue | None, list[OnnxValue]]:
        ctx.bound.update(zip(recurrence.states, (Broadcast(w, axes) for w in values), strict=True))
        following = vectorized(recurrence.yields)
        if not isinstance(recurrence, While):
            return None, following * copies
        running = ctx.graph.node("ReduceSum", following[0].cast(INT64), keepdims=0)
        return running.cast(BOOL), following

    count = ctx.scalar(
        const(LARGEST_SIZE) if isinstance(recurrence, While) else build.extent(counter)
    )
    return _emit_loop(ctx, counter, count, vectorized(recurrence.initial), step)


def fold(ctx: Context, expr: Fold) -> list[Broadcast]:
    axes, padded = ctx.axes_of(expr), expr
    if is_ragged(ctx, expr.counter):
        step, pairs = padded_var(ctx, expr.counter), zip(expr.yields, expr.states, strict=True)
        following = tuple(masked(expr.counter, step, new, old) for new, old in pairs)
        padded = Fold(step, expr.states, expr.initial, following)
    finals = ctx.once(expr, lambda: _recurrence(ctx, padded, padded.counter, axes, copies=1))
    return [Broadcast(value, axes) for value in finals]


def scan(ctx: Context, node: Scan) -> list[OnnxValue]:
    """Translates a scan to each of its carries at every step."""
    counter, others = node.axes[node.axis], node.axes[: node.axis] + node.axes[node.axis + 1 :]
    stacks = _recurrence(ctx, node, counter, others, copies=2)[len(node.states) :]
    return [ctx.expand(Broadcast(stack, (counter, *others)), node.axes) for stack in stacks]


def scatter(ctx: Context, node: Scatter) -> OnnxValue:
    """Scatters into the flattened base. Masked updates go to one spare element."""
    graph, size = ctx.graph, product(node.shape)
    ordering = node.combine in ("maximum", "minimum")
    wide = compute_type(node.dtype) if ordering else signed_type(node.dtype)
    base = ctx.reshape(ctx.value(node.base).cast(wide), [size])
    base = graph.node("Concat", base, graph.constant([0], wide), axis=0)
    offset = index.offset(node.index, index.strides(node.shape))
    target, value = build.apply("where", node.mask, offset, size), node.value
    domain = list(node.domain)
    for n, var in reversed([*enumerate(domain)]):
        if isinstance(var, Var) and is_ragged(ctx, var):
            domain[n] = step = padded_var(ctx, var)
            target = masked(var, step, target, size)
            value = masked(var, step, value, const(0, value.dtype))
    positions, updates = ctx.flat(target, (*domain,)), ctx.flat(value, (*domain,))
    how = _REDUCTIONS[node.combine]
    merged = graph.node("ScatterElements", base, positions, updates.cast(wide), reduction=how)
    if ordering and is_float(wide):  # a runtime may skip NaN
        nans = updates.cast(wide).nans()
        merged -= graph.node("ScatterElements", base.nans(), positions, nans, reduction="add")
    kept = graph.node("Slice", merged, ctx.vector([0]), ctx.vector([-1]))
    return ctx.reshape(kept, node.shape).cast(node.dtype)


def sort(ctx: Context, node: Sort) -> OnnxValue:
    """Translates an argsort, whose keys `jl.sort` made from one load, inverted to descend.

    Float keys are bit patterns, which ONNX cannot compute, so the load itself is sorted.
    """
    keys = node.keys
    assert isinstance(keys, Compute)
    element = next(iter(loads(keys.body)), keys.body)
    descending = isinstance(keys.body, Apply) and keys.body.op == "not"
    x = ctx.expand(ctx.evaluate(element), keys.axes)
    return top_indices(ctx, x, node.shape[-1], -1, largest=descending)


def top_indices(ctx: Context, x: OnnxValue, k: Expr | int, axis: int, largest: bool) -> OnnxValue:
    """The indices of the `k` greatest or least elements, best first. NaN is the greatest."""
    if x.dtype == "uint64":
        raise Inexpressible("onnxruntime cannot sort uint64")
    graph, wanted = ctx.graph, ctx.vector([k])

    def top(keys: OnnxValue, n: OnnxValue) -> OnnxValue:
        return graph.results("TopK", [keys, n], [keys.dtype, INT64], axis=axis, largest=largest)[1]

    if not is_float(x.dtype):
        return top(x.cast(compute_type(x.dtype)), wanted)
    if x.dtype != FLOAT64:  # float64 has room for infinity below NaN's key
        wide = x.cast(FLOAT64)
        return top(wide.equals(wide).select(wide.apply("Min", 1e300), math.inf), wanted)
    # TopK is stable, so a second pass separates NaN from infinity.
    length = graph.node("Gather", graph.node("Shape", x, dtype=INT64), graph.integers([axis]))
    order = top(x.equals(x).select(x, math.inf), length)
    is_nan = graph.node("GatherElements", (~x.equals(x)).cast(INT32), order, axis=axis)
    return graph.node("GatherElements", order, top(is_nan, wanted), axis=axis)
