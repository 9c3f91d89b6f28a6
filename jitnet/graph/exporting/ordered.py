"""What happens in order: loops, scans and folds as Loop, and scatters and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from jitnet.compiler.ir.dtypes import BOOL, FLOAT64, INT32, INT64, is_float
from jitnet.compiler.ir.expr import ZERO, Apply, Expr, Fold, loads
from jitnet.compiler.ir.graph import Compute, Loop, Node, Scan, Scatter, Sort
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import product
from jitnet.graph.exporting.builder import Inexpressible, Wire, carrier, declared, signed_carrier
from jitnet.graph.exporting.fields import Axes, Field, Writer
from jitnet.graph.exporting.reductions import is_ragged, longest, within

Round: TypeAlias = Callable[[list[Wire]], tuple[Wire | None, list[Wire]]]
"""From the states to whether to go on, and to the next states followed by the values to stack."""

_REDUCTIONS = {None: "none", "add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}


def _repeat(
    writer: Writer, counter: Expr, count: Wire, initial: Sequence[Wire], step: Round
) -> list[Wire]:
    """A Loop node: the final states, and then the stacks."""
    graph = writer.graph
    with writer.nested():
        number, going = graph.fresh("round", INT64), graph.fresh("going", BOOL)
        states = [graph.fresh("state", wire.dtype) for wire in initial]
        if counter is not ZERO:
            writer.bound[counter] = Field(number)
        proceed, results = step(states)
        given = [proceed or going, *results]
        inputs = [declared(number, ()), declared(going, ()), *map(declared, states)]
        outputs = [declared(graph.fresh("next", wire.dtype)) for wire in given]
        body = graph.finish(inputs, outputs, given)
    operands = [count, graph.constant(True), *initial]
    return graph.results("Loop", operands, [wire.dtype for wire in results], body=body)


def loop(writer: Writer, node: Loop, stacked: Sequence[Node]) -> list[Wire]:
    """The final states of a loop over whole values, and then the stacks of `stacked`."""

    def step(states: list[Wire]) -> tuple[Wire | None, list[Wire]]:
        writer.wires.update(zip(node.carried, states, strict=True))
        proceed = None if node.condition is None else writer.wire(node.condition).cast(BOOL)
        return proceed, [writer.wire(result) for result in (*node.yields, *stacked)]

    count = writer.wire(node.count) if isinstance(node.count, Node) else writer.scalar(node.count)
    return _repeat(writer, node.body.counter, count, list(map(writer.wire, node.initial)), step)


def _recur(
    writer: Writer, recurrence: Fold | Scan, counter: Expr, axes: Axes, copies: int
) -> list[Wire]:
    """Scalar states that are carried along `counter`, at every point of `axes` at once."""

    def everywhere(exprs: Sequence[Expr]) -> list[Wire]:
        return [writer.spread(writer.field(expr), axes) for expr in exprs]

    def step(wires: list[Wire]) -> tuple[None, list[Wire]]:
        writer.bound.update(zip(recurrence.states, (Field(w, axes) for w in wires), strict=True))
        return None, everywhere(recurrence.yields) * copies

    count = writer.scalar(build.extent(counter))
    return _repeat(writer, counter, count, everywhere(recurrence.initial), step)


def fold(writer: Writer, expr: Fold) -> list[Field]:
    """The final states of a fold."""
    axes, even = writer.axes_of(expr), expr
    if is_ragged(writer, expr.counter):
        step, pairs = longest(writer, expr.counter), zip(expr.yields, expr.states, strict=True)
        following = tuple(within(expr.counter, step, new, old) for new, old in pairs)
        even = Fold(step, expr.states, expr.initial, following)
    finals = writer.once(expr, lambda: _recur(writer, even, even.counter, axes, copies=1))
    return [Field(wire, axes) for wire in finals]


def scan(writer: Writer, node: Scan) -> list[Wire]:
    """Each state of a scan, at every step."""
    counter, others = node.axes[node.axis], node.axes[: node.axis] + node.axes[node.axis + 1 :]
    stacks = _recur(writer, node, counter, others, copies=2)[len(node.states) :]
    return [writer.spread(Field(stack, (counter, *others)), node.axes) for stack in stacks]


def scatter(writer: Writer, node: Scatter) -> Wire:
    """A scatter into the flattened base. Updates that are masked go to one spare element."""
    graph, size = writer.graph, product(node.shape)
    ordering = node.combine in ("maximum", "minimum")
    wide = carrier(node.dtype) if ordering else signed_carrier(node.dtype)
    base = writer.reshape(writer.wire(node.base).cast(wide), [size])
    base = graph.node("Concat", base, graph.constant([0], wide), axis=0)
    target = build.apply(
        "where", node.mask, index.offset(node.index, index.strides(node.shape)), size
    )
    positions, updates = writer.flat(target, node.domain), writer.flat(node.value, node.domain)
    how = _REDUCTIONS[node.combine]
    merged = graph.node("ScatterElements", base, positions, updates.cast(wide), reduction=how)
    if ordering and is_float(wide):  # a runtime may skip NaN
        nans = updates.cast(wide).nans()
        merged -= graph.node("ScatterElements", base.nans(), positions, nans, reduction="add")
    kept = graph.node("Slice", merged, writer.vector([0]), writer.vector([-1]))
    return writer.reshape(kept, node.shape).cast(node.dtype)


def sort(writer: Writer, node: Sort) -> Wire:
    """The positions that sort the keys, which `jl.sort` made of one read, inverted to descend.

    Floats are ranked by their bits, which ONNX cannot see, so the read itself is sorted.
    """
    keys = node.keys
    assert isinstance(keys, Compute)
    element = next(iter(loads(keys.body)), keys.body)
    descending = isinstance(keys.body, Apply) and keys.body.op == "not"
    x = writer.spread(writer.field(element), keys.axes)
    return best_positions(writer, x, node.shape[-1], -1, largest=descending)


def best_positions(writer: Writer, x: Wire, count: Expr | int, axis: int, largest: bool) -> Wire:
    """Where the `count` greatest or least elements are, best first. NaN is the greatest."""
    if x.dtype == "uint64":
        raise Inexpressible("onnxruntime cannot sort uint64")
    graph, wanted = writer.graph, writer.vector([count])

    def top(keys: Wire, k: Wire) -> Wire:
        return graph.results("TopK", [keys, k], [keys.dtype, INT64], axis=axis, largest=largest)[1]

    if not is_float(x.dtype):
        return top(x.cast(carrier(x.dtype)), wanted)
    if x.dtype != FLOAT64:  # float64 has room for infinity below NaN's key
        wide = x.cast(FLOAT64)
        return top(wide.equals(wide).select(wide.apply("Min", 1e300), math.inf), wanted)
    # TopK is stable, so a second pass separates NaN from infinity.
    length = graph.node("Gather", graph.node("Shape", x, dtype=INT64), graph.integers([axis]))
    order = top(x.equals(x).select(x, math.inf), length)
    is_nan = graph.node("GatherElements", (~x.equals(x)).cast(INT32), order, axis=axis)
    return graph.node("GatherElements", order, top(is_nan, wanted), axis=axis)
