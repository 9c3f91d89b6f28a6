"""Matches a concatenation: a chain of selections by the position along one axis."""

from __future__ import annotations

from typing import NamedTuple

from jitnet.compiler.ir.expr import ZERO, Apply, Expr
from jitnet.compiler.ir.graph import Compute
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import substitute


class Segment(NamedTuple):
    """The elements of a node are `body` from `start` to `stop` along `axis`."""

    axis: Expr
    start: Expr
    stop: Expr
    body: Expr

    def nest(self, node: Compute) -> tuple[list[Expr], list[Expr], Expr]:
        """Loops over just this segment, with the position and the value of each element."""
        step = index.variable(sub(self.stop, self.start))
        value, *position = substitute([self.body, *node.axes], {self.axis: add(self.start, step)})
        return [step if axis is self.axis else axis for axis in node.axes], position, value


def segments(node: Compute) -> list[Segment]:
    """The segments of `node`. There is one if it is no concatenation."""
    found: list[Segment] = []
    axis: Expr = ZERO
    start: Expr = ZERO
    is_rounded = isinstance(node.body, Apply) and node.body.op == "cast"
    body = node.body.args[0] if is_rounded else node.body  # 16-bit floats are selected as float32
    while isinstance(body, Apply) and body.op == "where" and (found or body.args[1].reads):
        condition = body.args[0]
        if not (isinstance(condition, Apply) and condition.op == "nonnegative"):
            break
        if len(condition.free) != 1 or not condition.free <= ({axis} if found else {*node.axes}):
            break
        [along] = condition.free
        stop = add(condition.args[0], along, 1)  # the condition is `along < stop`
        lengths = sub(stop, start), sub(build.extent(along), stop)
        if not stop.is_size or not all(map(intervals.nonnegative, lengths)):
            break
        found.append(Segment(along, start, stop, build.cast(body.args[1], node.dtype)))
        axis, start, body = along, stop, body.args[2]
    return [*found, Segment(axis, start, build.extent(axis), build.cast(body, node.dtype))]
