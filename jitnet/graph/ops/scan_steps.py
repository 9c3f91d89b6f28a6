"""Converters for the internal nodes that `scan.py` emits when it desugars Scan and SequenceMap."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import BoundsError, ShapeError
from jitnet.graph.ops.registry import converts
from jitnet.kernels.movement import flip, moveaxis
from jitnet.lang.shapes import element

DOMAIN = "jitnet"


@converts("ToSteps", domain=DOMAIN)
def to_steps(x: jl.Value, *, axis: int, reverse: int) -> jl.Value:
    """`x` with the scanned axis first, in the order of the steps."""
    x = moveaxis(x, axis, 0)
    return flip(x, 0) if reverse else x


@converts("FromSteps", domain=DOMAIN)
def from_steps(x: jl.Value, *, axis: int, reverse: int) -> jl.Value:
    """The inverse of `to_steps`."""
    return moveaxis(flip(x, 0) if reverse else x, 0, axis)


@converts("StepCount", domain=DOMAIN)
def step_count(*inputs: jl.Value) -> jl.Value:
    """The length that all scanned inputs share."""
    lengths = [x.shape[0] for x in inputs]
    if any(length != lengths[0] for length in lengths):
        raise ShapeError(f"the scanned inputs must have one length, but they have {lengths}")
    return jl.as_value(lengths[0])


@converts("FirstSteps", domain=DOMAIN)
def first_steps(x: jl.Value, length: jl.Value) -> jl.Value:
    """The first `length` steps of `x`: those within one sample's sequence length."""
    [count] = jl.known(length)
    if not 0 <= count <= x.shape[0]:
        raise ShapeError(f"a sequence length must be 0 to {x.shape[0]}, but it is {count}")
    return jl.compute((count, *x.shape[1:]), lambda *index: x[index])


@converts("AllSteps", domain=DOMAIN)
def all_steps(x: jl.Value, like: jl.Value) -> jl.Value:
    """Zero-pad `x` to as many steps as `like` has."""
    return jl.compute((like.shape[0], *x.shape[1:]), lambda *index: jl.load(x, index, other=0))


@converts("Step", domain=DOMAIN)
def step(x: jl.Value, counter: jl.Value) -> jl.Value:
    """One step's slice. In a traced loop the counter is an index, so this is a view."""
    position = element(counter)
    return jl.compute(x.shape[1:], lambda *index: x[position, *index])


@converts("Item", domain=DOMAIN)
def item(x: list[jl.Value] | jl.Value, counter: jl.Value) -> jl.Value:
    """One item of a sequence. A tensor is passed unchanged to every iteration."""
    if not isinstance(x, list):
        return x
    position: int = jl.known(counter)[0]
    if position >= len(x):
        raise BoundsError(f"position {position} is out of range for a sequence of {len(x)}")
    return x[position]
