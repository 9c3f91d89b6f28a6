"""Converters for RNN, GRU and LSTM: one layer per direction, in ONNX's axis and gate order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError, UnsupportedError
from jitnet.graph.ops.registry import converts, forwards_to
from jitnet.kernels import activations as functions
from jitnet.kernels import recurrent
from jitnet.kernels.movement import split, stack, swapaxes, transpose, unstack
from jitnet.kernels.recurrent import Activation
from jitnet.lang import Value

DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""Whether each direction runs backwards."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (jl.tanh, ()),
    "sigmoid": (jl.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: jl.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * jl.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: jl.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (functions.elu, (1.0,)),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
}
"""Each activation, with the defaults of its alpha and beta."""


def _each_direction(
    layer: Callable[..., tuple[Value, ...]],
    standard: Sequence[str],
    operands: tuple[Value, Value, Value, Value | None],
    states: list[Value | None],
    *others: Value | None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    """Call `layer(x, w, r, *biases, *states, *others)` for each direction, and stack.

    The keywords are the attributes that all three nodes have. `standard` is the default of
    `activations`.
    """
    x, w, r, b = operands
    if hidden_size is not None and r.shape[-1:] != (hidden_size,):
        raise ShapeError(f"hidden_size is {hidden_size}, but R has the shape {r.shape}")
    if layout:
        x, states = swapaxes(x, 0, 1), [None if s is None else swapaxes(s, 0, 1) for s in states]
    backwards = DIRECTIONS[direction]
    stacked = [w, r, *([None, None] if b is None else split(b, 2, axis=1)), *states, *others]
    for part in stacked:
        if part is not None and part.shape[:1] != (len(backwards),):
            raise ShapeError(f"shape {part.shape} does not fit the direction {direction!r}")
    slices = [[None] * len(backwards) if part is None else unstack(part) for part in stacked]
    chosen = _activations(activations, standard, activation_alpha, activation_beta, clip)
    runs = zip(backwards, *slices, strict=True)
    results = [layer(x, *own, reverse=back, activations=next(chosen)) for back, *own in runs]
    sequences, *finals = zip(*results, strict=True)
    y = stack(sequences, 1)
    return transpose(y, (2, 0, 1, 3)) if layout else y, *(stack(final, layout) for final in finals)


@converts("RNN", since=7, direction=DIRECTIONS, layout=(0, 1))
@forwards_to(_each_direction)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    outputs: int = 2,
    **attributes: Any,
) -> tuple[Value, ...]:
    layer = functools.partial(recurrent.rnn, lengths=lengths)
    return _each_direction(layer, ["Tanh"], (x, w, r, b), [h], **attributes)[:outputs]


@converts("GRU", since=7, direction=DIRECTIONS, layout=(0, 1))
@forwards_to(_each_direction)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    outputs: int = 2,
    **attributes: Any,
) -> tuple[Value, ...]:
    reset_after = bool(linear_before_reset)
    layer = functools.partial(recurrent.gru, lengths=lengths, order="zrn", reset_after=reset_after)
    return _each_direction(layer, ["Sigmoid", "Tanh"], (x, w, r, b), [h], **attributes)[:outputs]


@converts("LSTM", since=7, direction=DIRECTIONS, layout=(0, 1))
@forwards_to(_each_direction)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    p: Value | None = None,
    *,
    input_forget: int = 0,
    outputs: int = 3,
    **attributes: Any,
) -> tuple[Value, ...]:
    unit = functools.partial(recurrent.lstm, order="iofg", coupled=bool(input_forget))

    def layer(*inputs: Any, **settings: Any) -> tuple[Value, ...]:
        *operands, h, c, peepholes = inputs
        settings |= {"state": (h, c), "lengths": lengths, "peepholes": peepholes}
        y, state = unit(*operands, **settings)
        return y, *state

    standard = ["Sigmoid", "Tanh", "Tanh"]
    return _each_direction(layer, standard, (x, w, r, b), [h, c], p, **attributes)[:outputs]


def _activations(
    names: Sequence[str],
    standard: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> Iterator[list[Activation]]:
    """Yield each direction's activations. Each consumes the next alpha and beta that it needs."""
    parameters = iter(alphas), iter(betas)

    def bound(name: str, limit: float | None) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
        function, defaults = _ACTIVATIONS[name.lower()]
        own = list(map(next, parameters, defaults))
        return lambda x: function(x if limit is None else jl.clip(x, -limit, limit), *own)

    pending = iter(names) if names else itertools.cycle(standard)
    while len(group := list(itertools.islice(pending, len(standard)))) == len(standard):
        yield list(map(bound, group, (clip, clip, None)))  # an LSTM's cell state is not clipped
    raise ArgumentError(f"each direction needs {len(standard)} activations, but got {names} in all")
