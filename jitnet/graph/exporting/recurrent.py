"""Rules for standard recurrent layers: RNN, GRU and LSTM nodes. Any other kind becomes a Loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.graph import Compute, Input
from jitnet.graph.exporting.builder import OnnxValue
from jitnet.graph.exporting.context import Context, Rule, are_static
from jitnet.kernels import recurrent
from jitnet.kernels.activations import relu
from jitnet.kernels.recurrent import Activation
from jitnet.lang import Value
from jitnet.lang.values import node_of

_ACTIVATIONS: dict[str, Activation] = {"Sigmoid": jl.sigmoid, "Tanh": jl.tanh, "Relu": relu}


def _name_of(activation: Activation) -> str | None:
    """ONNX's name for an activation, recognized by the expression that it traces to."""
    probe = Value(Input((), FLOAT32))

    def formula(function: Activation) -> object:
        node = node_of(function(probe))
        return node.body if isinstance(node, Compute) else node

    own = formula(activation)
    return next((name for name, known in _ACTIVATIONS.items() if formula(known) is own), None)


def _layer(
    ctx: Context,
    op: str,
    gates: Sequence[int],
    states: Sequence[Value | None],
    given: dict[str, Any],
    **attributes: Any,
) -> list[OnnxValue] | None:
    """Emits one direction. `gates` gives the position in the weights of each of ONNX's gates."""
    graph, hidden = ctx.graph, given["weight_hh"].shape[1]
    parameters = [given[name] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
    operands = [x for x in (given["x"], *parameters, *states) if x is not None]
    names = list(map(_name_of, given["activations"]))
    if given["lengths"] is not None or None in names or not are_static(hidden):
        return None
    if any(x.dtype != FLOAT32 for x in operands):
        return None
    w, r, *biases = (_onnx_weight(ctx, x, gates, hidden) for x in parameters)
    first = [None if state is None else ctx.unsqueeze(ctx[state], [0]) for state in states]
    y, *finals = graph.results(
        op,
        [ctx[given["x"]], w, r, graph.node("Concat", *biases, axis=1), None, *first],
        [FLOAT32] * (1 + len(states)),
        hidden_size=hidden,
        direction="reverse" if given["reverse"] else "forward",
        activations=names,
        **attributes,
    )
    return [ctx.squeeze(y, [1]), *(ctx.squeeze(final, [0]) for final in finals)]


def _onnx_weight(ctx: Context, x: Value | None, gates: Sequence[int], hidden: int) -> OnnxValue:
    """Reorders the gates of a weight (zeros for a missing bias), and adds the direction axis."""
    graph = ctx.graph
    value = graph.constant(np.zeros(len(gates) * hidden, FLOAT32)) if x is None else ctx[x]
    if list(gates) != sorted(gates):
        rows = [gate * hidden + row for gate in gates for row in range(hidden)]
        value = graph.node("Gather", value, graph.integers(rows))
    return ctx.unsqueeze(value, [0])


def _rnn(ctx: Context, state: Value | None, **given: Any) -> list[OnnxValue] | None:
    return _layer(ctx, "RNN", [0], [state], given)


def _gru(
    ctx: Context, state: Value | None, order: str, reset_after: bool, **given: Any
) -> list[OnnxValue] | None:
    gates = list(map(order.index, "zrn"))
    return _layer(ctx, "GRU", gates, [state], given, linear_before_reset=int(reset_after))


def _lstm(ctx: Context, state: Any, order: str, **given: Any) -> list[OnnxValue] | None:
    if given["peepholes"] is not None or given["coupled"]:
        return None
    return _layer(ctx, "LSTM", list(map(order.index, "iofg")), state or [None, None], given)


RULES: dict[Callable[..., Any], Rule] = {
    recurrent.rnn: _rnn,
    recurrent.gru: _gru,
    recurrent.lstm: _lstm,
}
