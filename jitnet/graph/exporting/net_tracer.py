"""Tracing a net with symbolic sizes, and finding the sizes for which the trace is valid."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import Apply, Const, Expr, Symbol, const
from jitnet.compiler.ir.graph import Input
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.symbolic.shape_env import ShapeEnv, ShapeGuards
from jitnet.eager.autograd.tape import no_grad
from jitnet.eager.base import RetraceWithVariables, TensorBase
from jitnet.errors import ShapeError, UnsupportedError
from jitnet.graph.exporting.interface import Example, InputAxis, is_tensor
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import Trace, tracing
from jitnet.lang.values import Value, node_of
from jitnet.utils import pytree

_TRIED_SIZES = (*range(1, 1026), *(2**power + 1 for power in range(11, 21)))


class OpenTrace(NamedTuple):
    """A trace that is still open, with the net's inputs and its result."""

    trace: Trace
    inputs: list[Input]
    result: Any


@dataclass
class NetTracer:
    """A net, its examples, and the symbolic size of each dynamic axis."""

    net: Callable[..., Any]
    examples: Sequence[Any]
    inputs: Sequence[Example]
    labels: Mapping[InputAxis, str]

    def __post_init__(self) -> None:
        shapes = {x.name: x.shape for x in self.inputs}
        example = {label: shapes[axis.input][axis.number] for axis, label in self.labels.items()}
        self.names, self.numbers = list(example), list(example.values())
        self.sizes: dict[InputAxis, Expr] = {
            axis: Symbol(self.names.index(label), 1) if example[label] else const(0)
            for axis, label in self.labels.items()
        }

    @contextmanager
    def trace(self, numbers: Sequence[int]) -> Iterator[OpenTrace]:
        """Traces the net, with `numbers` as the concrete values of the symbols."""
        leaves, structure = pytree.flatten(tuple(self.examples))
        with tracing(numbers) as trace, no_grad():
            trace.device = next((x.device for x in leaves if isinstance(x, TensorBase)), "cpu")
            trace.modes = {}
            nodes = [Input(self._shape(x), x.dtype) for x in self.inputs]
            traced = (TensorBase._concrete(Value(node), trace.device) for node in nodes)
            arguments = (next(traced) if is_tensor(leaf) else leaf for leaf in leaves)
            try:
                result = self.net(*pytree.unflatten(structure, arguments))
            except GraphBreak as graph_break:
                origin = node_of(graph_break.value).origin or "this net"
                raise UnsupportedError(
                    f"cannot export {origin}: a shape or a branch depends on the contents of a "
                    "tensor there"
                ) from None
            except RetraceWithVariables:
                raise UnsupportedError(
                    "cannot export a net that writes to an input, or uses one as a Variable"
                ) from None
            yield OpenTrace(trace, nodes, result)

    def _shape(self, x: Example) -> tuple[Expr, ...]:
        axes = enumerate(x.shape)
        return tuple(self.sizes.get(InputAxis(x.name, n), const(size)) for n, size in axes)

    def resolve_axes(self, *, strict: bool) -> None:
        """Unifies the axes that the guards need equal, and specializes those that they pin.

        A specialized axis is an error if `strict`, and otherwise a warning.
        """
        while True:
            with self.trace(self.numbers) as opened:
                guards = opened.trace.guards
                forced = dict(guards.solution() or self._pinned(guards))
                sizes = rewrite(self.sizes.values(), done=dict(forced))
            if not forced:
                break
            self.sizes = dict(zip(self.sizes, sizes, strict=True))
        for axis, size in self.sizes.items():
            if isinstance(size, Const):
                _report_fixed(axis, size.value, strict)
        if refused := self._wrongly_refused(guards):
            warnings.warn(
                f"the net takes another branch at {refused} than for the example, so the file "
                "fails at that size; it holds only the example's branch",
                RuntimeWarning,
                stacklevel=3,
            )

    def nonempty_conditions(self) -> list[Expr]:
        """Returns `size - 1 >= 0` for each symbol for which the trace may be wrong at zero.

        They are not simplified, since the algebra takes every symbol to be at least 1.
        """
        unsafe = (symbol for symbol in self._symbols() if not self._may_be_zero(symbol))
        return [Apply("nonnegative", (build.apply("sub", s, const(1)),), BOOL) for s in unsafe]

    def _may_be_zero(self, symbol: Symbol) -> bool:
        """Whether a zero makes all outputs empty, in the shapes that the net itself gives."""
        numbers, empty = self._with_size(symbol, 0), copy.copy(self)
        shapes = self._output_shapes(numbers)
        if not all(0 in shape for shape in shapes):
            return False
        sizes = rewrite(self.sizes.values(), done={symbol: const(0)})
        empty.sizes = dict(zip(self.sizes, sizes, strict=True))
        try:
            return empty._output_shapes(numbers) == shapes
        except Exception:  # a net may refuse a size with any error
            return False

    def _output_shapes(self, numbers: Sequence[int]) -> list[list[int]]:
        """The shapes that the example's trace gives when the symbols have the values `numbers`."""
        with self.trace(self.numbers) as opened:
            leaves, values = pytree.flatten(opened.result)[0], ShapeEnv(list(numbers))
            shapes = (
                node_of(x).shape if is_tensor(x) or isinstance(x, Value) else ()
                for x in leaves
                if x is not None
            )
            return [[values[size] for size in shape] for shape in shapes]

    def _symbols(self) -> list[Symbol]:
        return [size for size in dict.fromkeys(self.sizes.values()) if isinstance(size, Symbol)]

    def _with_size(self, symbol: Symbol, size: int) -> list[int]:
        return [size if k == symbol.number else n for k, n in enumerate(self.numbers)]

    def _sizes_where(self, symbol: Symbol, guards: ShapeGuards, *, valid: bool) -> Iterator[int]:
        """Yields the sizes, other than the example's, at which the guards hold (or fail)."""
        for size in _TRIED_SIZES:
            values = ShapeEnv(self._with_size(symbol, size))
            holds = all(values[condition] for condition in guards.conditions)
            if holds == valid and size != self.numbers[symbol.number]:
                yield size

    def _pinned(self, guards: ShapeGuards) -> dict[Expr, Expr]:
        pinned = (s for s in self._symbols() if not any(self._sizes_where(s, guards, valid=True)))
        return {symbol: const(self.numbers[symbol.number]) for symbol in pinned}

    def _wrongly_refused(self, guards: ShapeGuards) -> str | None:
        """Finds a size just outside the guards at which the net itself would work."""
        for symbol in self._symbols():
            refused = list(self._sizes_where(symbol, guards, valid=False))
            example = self.numbers[symbol.number]
            below, above = [n for n in refused if n < example], [n for n in refused if n > example]
            for size in below[-1:] + above[:1]:
                # A net may refuse a size with any error.
                with suppress(Exception), self.trace(self._with_size(symbol, size)):
                    return f"{self.names[symbol.number]} = {size}"
        return None


def _report_fixed(axis: InputAxis, size: int, strict: bool) -> None:
    cause = f"the net is traced for a size of {size} only" if size else "its example is empty"
    if strict:
        raise ShapeError(f"{axis} cannot be dynamic: {cause}")
    warnings.warn(
        f"{axis} is fixed in the file: {cause}; give dynamic_axes to choose the axes yourself",
        RuntimeWarning,
        stacklevel=4,
    )
