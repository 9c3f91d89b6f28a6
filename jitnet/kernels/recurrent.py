"""Recurrent layers, one direction each, over inputs of shape (steps, batch, features).

The inputs of all steps are projected in one product, so the loop holds only the product with the
state. Each layer returns its outputs at every step and its final state. A sample stops at its
item of `lengths`: from there on its outputs are zero and its state stays. Linear attention is such
a recurrence too, with no weights of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels import reductions
from jitnet.kernels.contractions import linear, matmul
from jitnet.kernels.creation import full
from jitnet.kernels.movement import expand_dims, flip, split
from jitnet.lang import Scalar, Value

Activation: TypeAlias = Callable[[Value], Value]
State: TypeAlias = tuple[Value, ...]


@jl.define
def rnn(
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias_ih: Value | None = None,
    bias_hh: Value | None = None,
    state: Value | None = None,
    *,
    lengths: Value | None = None,
    reverse: bool = False,
    activations: Sequence[Activation] = (jl.tanh,),
) -> tuple[Value, Value]:
    """An Elman layer."""
    [squash] = activations

    def step(given: Value, h: Value) -> State:
        return (squash(given + linear(h, weight_hh, bias_hh)),)

    start = _start(x, weight_ih, weight_hh, [state], gates=1)
    outputs, (h,) = _recur(linear(x, weight_ih, bias_ih), start, step, lengths, reverse)
    return outputs, h


@jl.define
def gru(
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias_ih: Value | None = None,
    bias_hh: Value | None = None,
    state: Value | None = None,
    *,
    lengths: Value | None = None,
    reverse: bool = False,
    activations: Sequence[Activation] = (jl.sigmoid, jl.tanh),
    order: str = "rzn",
    reset_after: bool = True,
) -> tuple[Value, Value]:
    """A gated recurrent unit, whose weights stack the reset, update and new gates in `order`.

    The reset gate scales the state's product if `reset_after`, and otherwise the state itself.
    """
    gate, squash = activations
    start = _start(x, weight_ih, weight_hh, [state], gates=3)
    weights = _gates(weight_hh, order, "rzn", axis=0)
    biases = [None] * 3 if bias_hh is None else _gates(bias_hh, order, "rzn")

    def step(given: Value, h: Value) -> State:
        r, z, n = _gates(given, order, "rzn")
        if reset_after:
            from_r, from_z, from_n = _gates(linear(h, weight_hh, bias_hh), order, "rzn")
            recalled = gate(r + from_r) * from_n
        else:
            from_r, from_z = (linear(h, weights[i], biases[i]) for i in (0, 1))
            recalled = linear(gate(r + from_r) * h, weights[2], biases[2])
        update = gate(z + from_z)
        return ((1 - update) * squash(n + recalled) + update * h,)

    outputs, (h,) = _recur(linear(x, weight_ih, bias_ih), start, step, lengths, reverse)
    return outputs, h


@jl.define
def lstm(
    x: Value,
    weight_ih: Value,
    weight_hh: Value,
    bias_ih: Value | None = None,
    bias_hh: Value | None = None,
    state: Sequence[Value | None] | None = None,
    *,
    lengths: Value | None = None,
    reverse: bool = False,
    activations: Sequence[Activation] = (jl.sigmoid, jl.tanh, jl.tanh),
    order: str = "ifgo",
    peepholes: Value | None = None,
    coupled: bool = False,
) -> tuple[Value, tuple[Value, Value]]:
    """A long short-term memory, whose state is the pair (hidden, cell).

    The weights stack the input, forget, cell and output gates in `order`, and `peepholes` the
    same without the cell gate. If `coupled`, the forget gate is one minus the input gate.
    """
    gate, squash_input, squash_cell = activations
    peeps = None if peepholes is None else _gates(peepholes, order.replace("g", ""), "ifo")

    def step(given: Value, h: Value, c: Value) -> State:
        i, f, g, o = _gates(given + linear(h, weight_hh, bias_hh), order, "ifgo")
        if peeps:
            i, f = i + peeps[0] * c, f + peeps[1] * c
        admit = gate(i)
        c = (1 - admit if coupled else gate(f)) * c + admit * squash_input(g)
        return gate(o + peeps[2] * c if peeps else o) * squash_cell(c), c

    start = _start(x, weight_ih, weight_hh, (None, None) if state is None else state, gates=4)
    outputs, (h, c) = _recur(linear(x, weight_ih, bias_ih), start, step, lengths, reverse)
    return outputs, (h, c)


@jl.define
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    state: Value,
    decay: Value | None = None,
    rate: Value | None = None,
) -> tuple[Value, Value, Value]:
    """Attention with a matrix for a memory: the readings and the state at each step, and the last.

    Keys and values are (steps, batch, heads, features), and queries have an axis before their
    features for those that share a head. Each step scales the state's rows by `exp(decay)` and adds
    the outer product of key and value. With a `rate`, it adds that share of what the state does
    not yet recall of the value: the delta rule.
    """

    def body(t: Scalar, state: Value) -> tuple[Value, tuple[Value, Value]]:
        k, update = expand_dims(_at(key, t), -1), _at(value, t)
        if decay is not None:
            state = state * expand_dims(jl.exp(_at(decay, t)), -1)
        if rate is not None:
            update = _at(rate, t) * (update - reductions.sum(state * k, -2))
        state = state + k * expand_dims(update, -2)
        return state, (matmul(_at(query, t), state), state)

    final, (readings, states) = jl.unfold(key.shape[0], state, body)
    return readings, states, final


def _at(x: Value, t: Scalar) -> Value:
    return jl.compute(x.shape[1:], lambda *index: x[t, *index])


def _recur(
    given: Value, start: State, step: Callable[..., State], lengths: Value | None, reverse: bool
) -> tuple[Value, State]:
    """Runs `step(given[t], *state)` through time. The first part of each state is the output."""
    steps, batch, _ = given.shape
    if lengths is not None and lengths.shape != (batch,):
        raise ShapeError(f"a batch of {batch} needs as many lengths, not shape {lengths.shape}")

    def body(k: Scalar, state: State) -> tuple[State, Value]:
        t = steps - 1 - k if reverse else k
        after = step(_at(given, t), *state)
        after = tuple(jl.cast(new, old.dtype) for new, old in zip(after, state, strict=True))
        if lengths is None:
            return after, after[0]
        running = jl.compute((batch, 1), lambda n, _: t < lengths[n])
        kept = tuple(jl.where(running, new, old) for new, old in zip(after, state, strict=True))
        return kept, jl.where(running, after[0], 0)

    final, outputs = jl.unfold(steps, tuple(jl.cast(part, given.dtype) for part in start), body)
    return flip(outputs, 0) if reverse else outputs, final


def _start(
    x: Value, weight_ih: Value, weight_hh: Value, state: Sequence[Value | None], gates: int
) -> State:
    """The first state, with zeros for what is not given, once all shapes are seen to agree."""
    if x.ndim != 3 or weight_hh.ndim != 2:
        raise ShapeError(
            "expected an input (steps, batch, features) and a state's weight of two axes, "
            f"but got {x.shape} and {weight_hh.shape}"
        )
    (_, batch, features), hidden = x.shape, weight_hh.shape[1]
    if weight_ih.ndim == 2 and features != weight_ih.shape[1]:
        raise ShapeError(
            f"the input's weight takes {weight_ih.shape[1]} features, but the input has {features}"
        )
    zeros = full((batch, hidden), 0, x.dtype)
    start = tuple(zeros if part is None else part for part in state)
    for name, value, shape in [
        ("the input's weight", weight_ih, (gates * hidden, features)),
        ("the state's weight", weight_hh, (gates * hidden, hidden)),
        *(("the state", part, (batch, hidden)) for part in start),
    ]:
        if value.shape != shape:
            raise ShapeError(f"{name} must have the shape {shape}, not {value.shape}")
    return start


def _gates(x: Value, order: str, wanted: str, axis: int = -1) -> list[Value]:
    """The equal parts of `x` along `axis`, which lie in `order`, listed as `wanted`."""
    if sorted(order) != sorted(wanted):
        raise ArgumentError(f"order must be an arrangement of {wanted!r}, not {order!r}")
    parts = split(x, len(order), axis)
    return [parts[order.index(name)] for name in wanted]
