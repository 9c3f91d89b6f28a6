"""Unidirectional RNN, GRU and LSTM layers over (steps, batch, features), and linear attention.

One GEMM projects the inputs of all steps, so the loop holds only the matmul with the state. Each
layer returns its outputs at every step and its final state. Sample n stops after `lengths[n]`
steps: its later outputs are zero and its state is frozen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels import reductions
from jitnet.kernels.contractions import linear, matmul
from jitnet.kernels.creation import full
from jitnet.kernels.movement import expand_dims, flip, split
from jitnet.lang import Scalar, Value

Activation: TypeAlias = Callable[[Value], Value]
State: TypeAlias = tuple[Value, ...]


def rnn_cell(
    from_x: Value, from_h: Value, h: Value, *, activations: Sequence[Activation] = (jl.tanh,)
) -> State:
    """The next state, given the affine maps of the input and of the state. So are the others."""
    [act] = activations
    return (act(from_x + from_h),)


def gru_cell(
    from_x: Value,
    from_h: Value,
    h: Value,
    *,
    activations: Sequence[Activation] = (jl.sigmoid, jl.tanh),
    order: str = "rzn",
) -> State:
    """A GRU's cell, whose reset gate applies after the state's matmul."""
    gate, act = activations
    (r, z, n), (from_r, from_z, from_n) = (_gates(x, order, "rzn") for x in (from_x, from_h))
    update = gate(z + from_z)
    return ((1 - update) * act(n + gate(r + from_r) * from_n) + update * h,)


def lstm_cell(
    from_x: Value,
    from_h: Value,
    h: Value,
    c: Value,
    *,
    activations: Sequence[Activation] = (jl.sigmoid, jl.tanh, jl.tanh),
    order: str = "ifgo",
    peepholes: Sequence[Value] = (),
    coupled: bool = False,
) -> State:
    """An LSTM's cell. `peepholes` are those of the input, forget and output gates."""
    gate, act_input, act_cell = activations
    i, f, g, o = _gates(from_x + from_h, order, "ifgo")
    if peepholes:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    input_gate = gate(i)
    c = (1 - input_gate if coupled else gate(f)) * c + input_gate * act_input(g)
    return gate(o + peepholes[2] * c if peepholes else o) * act_cell(c), c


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
    """An Elman RNN: `h = activation(linear(x, weight_ih) + linear(h, weight_hh))`."""

    def step(projected: Value, h: Value) -> State:
        return rnn_cell(projected, linear(h, weight_hh, bias_hh), h, activations=activations)

    start = first_state(x, weight_ih, weight_hh, [state], gates=1)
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

    The reset gate applies after the state's matmul if `reset_after`, and otherwise before it.
    """
    gate, act = activations
    start = first_state(x, weight_ih, weight_hh, [state], gates=3)
    weights = _gates(weight_hh, order, "rzn", axis=0)
    biases = [None] * 3 if bias_hh is None else _gates(bias_hh, order, "rzn")

    def step(projected: Value, h: Value) -> State:
        if reset_after:
            from_h = linear(h, weight_hh, bias_hh)
            return gru_cell(projected, from_h, h, activations=activations, order=order)
        r, z, n = _gates(projected, order, "rzn")
        from_r, from_z = (linear(h, weights[i], biases[i]) for i in (0, 1))
        from_h = linear(gate(r + from_r) * h, weights[2], biases[2])
        update = gate(z + from_z)
        return ((1 - update) * act(n + from_h) + update * h,)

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
    peeps = () if peepholes is None else _gates(peepholes, order.replace("g", ""), "ifo")
    cell = partial(
        lstm_cell, activations=activations, order=order, peepholes=peeps, coupled=coupled
    )

    def step(projected: Value, h: Value, c: Value) -> State:
        return cell(projected, linear(h, weight_hh, bias_hh), h, c)

    start = first_state(x, weight_ih, weight_hh, (None, None) if state is None else state, gates=4)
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
    """Linear attention with a matrix state. Returns all outputs, all states and the last state.

    Keys and values are (steps, batch, heads, features). Queries have a further axis before the
    features, for those that share a head. Each step scales the state's rows by `exp(decay)` and
    adds `outer(key, value)`. With a `rate`, `value` becomes `rate * (value - key @ state)`: the
    delta rule.
    """

    def body(t: Scalar, state: Value) -> tuple[Value, tuple[Value, Value]]:
        k, update = expand_dims(at_step(key, t), -1), at_step(value, t)
        if decay is not None:
            state = state * expand_dims(jl.exp(at_step(decay, t)), -1)
        if rate is not None:
            update = at_step(rate, t) * (update - reductions.sum(state * k, -2))
        state = state + k * expand_dims(update, -2)
        return state, (matmul(at_step(query, t), state), state)

    final, (outputs, states) = jl.unfold(key.shape[0], state, body)
    return outputs, states, final


def limits(x: Value, lengths: Value | None) -> Callable[[Scalar], Any]:
    """Checks `lengths`, and returns the number of steps as a function of the sample."""
    steps, batch, _ = x.shape
    if lengths is not None and lengths.shape != (batch,):
        raise ShapeError(f"a batch of {batch} needs as many lengths, not shape {lengths.shape}")
    return lambda n: steps if lengths is None else lengths[n]


def at_step(x: Value, t: Scalar | int) -> Value:
    """`x[t]`."""
    return jl.compute(x.shape[1:], lambda *index: x[t, *index])


def _recur(
    projected: Value, start: State, step: Callable[..., State], lengths: Value | None, reverse: bool
) -> tuple[Value, State]:
    """Scan `step(projected[t], *state)` over time. The first item of each state is the output."""
    (steps, batch, _), limit = projected.shape, limits(projected, lengths)

    def body(k: Scalar, state: State) -> tuple[State, Value]:
        t = steps - 1 - k if reverse else k
        after = step(at_step(projected, t), *state)
        after = tuple(jl.cast(new, old.dtype) for new, old in zip(after, state, strict=True))
        if lengths is None:
            return after, after[0]
        running = jl.compute((batch, 1), lambda n, _: t < limit(n))
        kept = tuple(jl.where(running, new, old) for new, old in zip(after, state, strict=True))
        return kept, jl.where(running, after[0], 0)

    final, outputs = jl.unfold(steps, tuple(jl.cast(part, projected.dtype) for part in start), body)
    return flip(outputs, 0) if reverse else outputs, final


def first_state(
    x: Value, weight_ih: Value, weight_hh: Value, state: Sequence[Value | None], gates: int
) -> State:
    """Check all shapes, and return the initial state, with zeros for the parts not given."""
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
    """Split `x` along `axis` into gates stored in `order`, and list them as in `wanted`."""
    if sorted(order) != sorted(wanted):
        raise ArgumentError(f"order must be an arrangement of {wanted!r}, not {order!r}")
    parts = split(x, len(order), axis)
    return [parts[order.index(name)] for name in wanted]
