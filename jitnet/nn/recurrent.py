"""Multi-layer, optionally bidirectional RNN, GRU and LSTM, with PyTorch's parameter names."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from numpy.typing import DTypeLike

from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.ops.arrays import concatenate, expand_dims, squeeze, swapaxes
from jitnet.eager.ops.convert import as_tensor_like
from jitnet.eager.ops.sampling import probability
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.recurrent_stacks import CELLS, recurrent_stack
from jitnet.nn.functional import dropout
from jitnet.nn.module import Module, export_modes
from jitnet.nn.parameters import uniform
from jitnet.runtime.devices import backend_of

_stack = builtin(recurrent_stack)


class _Recurrent(Module):
    _kind: str
    _state_parts: ClassVar[int] = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        if min(hidden_size, num_layers) < 1:
            raise ArgumentError(
                f"hidden_size and num_layers must be positive, not {hidden_size} and {num_layers}"
            )
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.bias, self.dropout = bias, probability(dropout)
        rows, directions = CELLS[self._kind].gates * hidden_size, self._directions()
        for layer, reverse in itertools.product(range(num_layers), directions):
            features = hidden_size * len(directions) if layer else input_size
            shapes = (rows, features), (rows, hidden_size), (rows,), (rows,)
            for name, shape in zip(self._names(layer, reverse), shapes, strict=False):
                setattr(self, name, uniform(shape, hidden_size, device, dtype))

    def _directions(self) -> tuple[bool, ...]:
        """For each direction, whether it runs backwards."""
        return (False, True) if self.bidirectional else (False,)

    def _names(self, layer: int, reverse: bool) -> list[str]:
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if self.bias else 2]
        return [f"{kind}_l{layer}{'_reverse' * reverse}" for kind in kinds]

    def forward(self, x: Any, hx: Any = None, *, lengths: Any = None) -> tuple[Any, Any]:
        """Return the last layer's outputs, and the final states of all layers and directions.

        `x` is (steps, batch, features), or has no batch axis. Sample n stops after `lengths[n]`
        steps, as in a packed sequence: its later outputs are zero.
        """
        x, start = as_tensor_like(x), self._start(hx)
        if x.ndim == 2:
            start = [part if part is None else expand_dims(part, 1) for part in start]
            y, final = self._layers(expand_dims(x, 1), start, lengths)
            y, final = squeeze(y, 1), [squeeze(part, 1) for part in final]
        else:
            y, final = self._layers(swapaxes(x, 0, 1) if self.batch_first else x, start, lengths)
            y = swapaxes(y, 0, 1) if self.batch_first else y
        return y, tuple(final) if self._state_parts > 1 else final[0]

    def _start(self, hx: Any) -> list[Any]:
        if hx is None:
            return [None] * self._state_parts
        parts = list(map(as_tensor_like, hx if self._state_parts > 1 else [hx]))
        count = self.num_layers * len(self._directions())
        if [part.shape[:1] for part in parts] != [(count,)] * self._state_parts:
            raise ShapeError(
                f"the state must be {self._state_parts} of ({count}, batch, {self.hidden_size}), "
                f"but its shapes are {[part.shape for part in parts]}"
            )
        return parts

    def _layers(self, x: Any, start: Sequence[Any], lengths: Any) -> tuple[Any, list[Any]]:
        directions, finals = self._directions(), []
        cells = itertools.product(range(self.num_layers), directions)
        weights: list[list[Any]] = [
            [*(getattr(self, name) for name in self._names(*x)), None, None][:4] for x in cells
        ]
        together = len(directions) if self.dropout and self.training else len(weights)
        # An export keeps each layer and direction apart, as one ONNX node.
        is_gpu = backend_of(weights[0][0].device).cost_model.is_simt
        batches_cells = is_gpu and export_modes() is None
        lengths = lengths if lengths is None else as_tensor_like(lengths)
        for first in range(0, len(weights), together):
            x, own = dropout(x, self.dropout, first > 0), slice(first, first + together)
            state = [part if part is None else part[own] for part in start]
            settings = self._kind, self.bidirectional, batches_cells
            x, final = _stack(x, weights[own], state, lengths, *settings)
            finals.append(final)
        return x, [concatenate(parts) for parts in zip(*finals, strict=True)]


class RNN(_Recurrent):
    """An Elman RNN, with a "tanh" or "relu" nonlinearity."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ArgumentError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        self.nonlinearity = nonlinearity
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, device=device, dtype=dtype)

    @property
    def _kind(self) -> str:  # type: ignore[override]
        return f"rnn_{self.nonlinearity}"


class GRU(_Recurrent):
    """A gated recurrent unit."""

    _kind = "gru"


class LSTM(_Recurrent):
    """A long short-term memory, whose state is the pair (hidden, cell)."""

    _kind, _state_parts = "lstm", 2
