"""Multi-layer and bidirectional recurrent networks, with PyTorch's cells.

On a GPU a step takes the latency of its kernels, whatever their size. So there several cells
advance in one loop, by batched GEMMs: both directions of a layer, or else all layers as a
wavefront, in which each is one step behind the layer below it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jitnet.lang as jl
from jitnet.kernels import recurrent
from jitnet.kernels.activations import relu
from jitnet.kernels.contractions import linear
from jitnet.kernels.movement import concatenate, flip, stack, unstack
from jitnet.kernels.recurrent import State, at_step
from jitnet.lang import Scalar, Value

Weights: TypeAlias = Sequence[Any]
"""A cell's `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`. The biases may be None."""

_CACHED_BYTES = 1 << 25  # of weights that stay in a GPU's L2 from step to step


class Cell(NamedTuple):
    """A kind of recurrent unit."""

    layer: Callable[..., Any]
    step: Callable[..., State]
    gates: int


CELLS = {
    "rnn_tanh": Cell(recurrent.rnn, recurrent.rnn_cell, 1),
    "rnn_relu": Cell(
        partial(recurrent.rnn, activations=[relu]),
        partial(recurrent.rnn_cell, activations=[relu]),
        1,
    ),
    "gru": Cell(recurrent.gru, recurrent.gru_cell, 3),
    "lstm": Cell(recurrent.lstm, recurrent.lstm_cell, 4),
}


@jl.define
def recurrent_stack(
    x: Value,
    weights: Sequence[Weights],
    start: Sequence[Any],
    lengths: Value | None,
    kind: str,
    bidirectional: bool,
    batches_cells: bool,
) -> tuple[Value, list[Value]]:
    """The last layer's outputs, and each part of the final state as (cells, batch, hidden).

    `weights`, and the first axis of each part of `start`, have the cells layer by layer. A part
    that is None starts as zeros. Unless it `batches_cells`, each has a loop of its own.
    """
    cell, count = CELLS[kind], 1 + bidirectional
    states = [[x if x is None else at_step(x, n) for x in start] for n in range(len(weights))]
    if batches_cells and not bidirectional and _suits_wavefront(x, weights):
        return _wavefront(cell, x, weights, states, lengths)
    finals = []
    for first in range(0, len(weights), count):
        run = _both_directions if batches_cells and bidirectional else _each_direction
        x, final = run(cell, x, weights[first:][:count], states[first:][:count], lengths)
        finals.append(final)
    return x, [concatenate(parts) for parts in zip(*finals, strict=True)]


def _each_direction(
    cell: Cell, x: Value, weights: Sequence[Weights], states: Sequence[Any], lengths: Value | None
) -> tuple[Value, list[Value]]:
    outputs, finals = [], []
    for reverse, own, state in zip((False, True), weights, states, strict=False):
        is_pair = len(state) > 1
        y, final = cell.layer(
            x, *own, state if is_pair else state[0], lengths=lengths, reverse=reverse
        )
        outputs.append(y)
        finals.append(final if is_pair else [final])
    return concatenate(outputs, -1), [stack(parts) for parts in zip(*finals, strict=True)]


def _both_directions(
    cell: Cell, x: Value, weights: Sequence[Weights], states: Sequence[Any], lengths: Value | None
) -> tuple[Value, list[Value]]:
    start = _stacked_start(cell, x, weights[0], states)
    forward, backward = (linear(x, weight, bias) for weight, _, bias, _ in weights)
    projected, limit = stack([forward, flip(backward, 0)], 1), recurrent.limits(x, lengths)

    def is_running(k: Scalar, direction: Scalar, n: Scalar) -> Any:
        return lengths is None or jl.where(direction == 0, k, x.shape[0] - 1 - k) < limit(n)

    def inputs(k: Scalar, _: Value) -> Value:
        return at_step(projected, k)

    hidden, final = _batched_loop(cell, x.shape[0], inputs, is_running, weights, start)
    forward, backward = unstack(hidden, 1)
    return _within(concatenate([forward, flip(backward, 0)], -1), lengths), final


def _suits_wavefront(x: Value, weights: Sequence[Weights]) -> bool:
    """Whether the steps repay the ramp at each end, and all layers' weights stay in cache."""
    size = 2 * len(weights) * weights[0][1].size * weights[0][1].dtype.itemsize
    return bool(len(weights) > 1 and size <= _CACHED_BYTES and x.shape[0] >= len(weights))


def _wavefront(
    cell: Cell, x: Value, weights: Sequence[Weights], states: Sequence[Any], lengths: Value | None
) -> tuple[Value, list[Value]]:
    start, last = _stacked_start(cell, x, weights[0], states), len(weights) - 1
    projected, limit = linear(x, *weights[0][::2]), recurrent.limits(x, lengths)
    from_below, steps = _batched_linear([own[::2] for own in weights[1:]]), x.shape[0]

    def is_running(k: Scalar, layer: Scalar, n: Scalar) -> Any:
        return (k >= layer) & (k - layer < jl.minimum(limit(n), steps))

    def inputs(k: Scalar, h: Value) -> Value:
        shape = (1, *projected.shape[1:])
        first = jl.compute(shape, lambda _, *at: jl.load(projected, (k, *at)), projected.dtype)
        return concatenate([first, from_below(h)])

    hidden, final = _batched_loop(cell, steps + last, inputs, is_running, weights, start)
    top = jl.compute((steps, *hidden.shape[2:]), lambda t, *at: hidden[t + last, last, *at])
    return _within(top, lengths), final


def _within(y: Value, lengths: Value | None) -> Value:
    """`y`, with zeros past the length of each sample."""
    if lengths is None:
        return y
    return jl.compute(y.shape, lambda t, n, j: jl.where(t < lengths[n], y[t, n, j], 0))


def _stacked_start(cell: Cell, x: Value, first: Weights, states: Sequence[Any]) -> State:
    """Checks the shapes. The state has the type of the projected input, as a single layer's has."""
    checked = [recurrent.first_state(x, first[0], first[1], own, cell.gates) for own in states]
    dtype = linear(x, *first[::2]).dtype
    return tuple(jl.cast(stack(parts), dtype) for parts in zip(*checked, strict=True))


def _batched_linear(layers: Sequence[Weights]) -> Callable[[Value], Value]:
    """`linear` for each (weight, bias), on the slice of its operand that has the same number."""
    matrices, biases = zip(*layers, strict=True)
    weight, bias = stack(matrices), None if biases[0] is None else stack(biases)
    cells, outputs, inputs = weight.shape

    def applied(x: Value) -> Value:
        def process(c: Scalar, n: Scalar, j: Scalar) -> Scalar:
            total = jl.sum(x[c, n, k] * weight[c, j, k] for k in jl.range(inputs))
            return total if bias is None else total + bias[c, j]

        return jl.compute((cells, x.shape[1], outputs), process)

    return applied


def _batched_loop(
    cell: Cell,
    count: int,
    inputs: Callable[[Scalar, Value], Value],
    is_running: Callable[[Scalar, Scalar, Scalar], Any],
    weights: Sequence[Weights],
    start: State,
) -> tuple[Value, list[Value]]:
    """Returns every step's hidden states, and the final state. An idle cell keeps its state."""
    from_state = _batched_linear([own[1::2] for own in weights])

    def body(k: Scalar, state: State) -> tuple[State, Value]:
        after = cell.step(inputs(k, state[0]), from_state(state[0]), *state)
        running = jl.compute((*state[0].shape[:2], 1), lambda c, n, _: is_running(k, c, n))
        pairs = zip(after, state, strict=True)
        kept = tuple(jl.where(running, jl.cast(new, old.dtype), old) for new, old in pairs)
        return kept, kept[0]

    final, hidden = jl.unfold(count, start, body)
    return hidden, list(final)
