"""The exporter's graph builder, and `OnnxValue`, a typed tensor whose operators add nodes."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jitnet.compiler.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType, is_float, is_half
from jitnet.graph.io.builder import OnnxBuilder, element_type
from jitnet.graph.io.proto import needed_tensors

_SMALL = 64  # elements; equal constants up to this size are written once


class Inexpressible(Exception):
    """Something has no form in standard nodes. The translator reports it with the op's name."""


@dataclass(frozen=True)
class OnnxValue:
    """A tensor of the graph under construction. Its operators also take Python numbers."""

    graph: ExportBuilder
    name: str
    dtype: DType

    def apply(self, op: str, *others: Any, **attributes: Any) -> OnnxValue:
        """Adds the node `op` on this and `others`, computed in `compute_type` and cast back."""
        wide = compute_type(self.dtype)
        operands = (self.like(x).cast(wide) for x in (self, *others))
        return self.graph.node(op, *operands, **attributes).cast(self.dtype)

    def compare(self, op: str, other: Any) -> OnnxValue:
        wide = compute_type(self.dtype)
        return self.graph.node(op, self.cast(wide), self.like(other).cast(wide), dtype=BOOL)

    def select(self, chosen: Any, other: Any) -> OnnxValue:
        """`chosen` where this condition holds, and `other` elsewhere.

        onnxruntime's Where turns a -0.0 of its first choice into 0.0. So a plain number goes first,
        and two tensors are each selected against one, and multiplied.
        """
        typed = chosen if isinstance(chosen, OnnxValue) else other
        chosen, other = typed.like(chosen), typed.like(other)
        if not is_float(typed.dtype) or chosen._is_plain_number():
            return self.where(chosen, other)
        if other._is_plain_number():
            return (~self).where(other, chosen)
        one = typed.like(1)
        return (~self).where(one, chosen) * self.where(one, other)

    def where(self, chosen: OnnxValue, other: OnnxValue) -> OnnxValue:
        """`select` as a single Where node, for a `chosen` that is never -0.0."""
        wide = signed_type(chosen.dtype)
        sides = chosen.cast(wide), other.cast(wide)
        return self.graph.node("Where", self, *sides, dtype=wide).cast(chosen.dtype)

    def _is_plain_number(self) -> bool:
        """Whether this is a constant of one element other than -0.0."""
        array = self.graph.arrays.get(self.name)
        if array is None or array.size != 1:
            return False
        return bool(array.any() or not np.signbit(array).any())

    def like(self, value: Any) -> OnnxValue:
        """Makes a constant of this tensor's type from a number. A tensor is returned as it is."""
        return value if isinstance(value, OnnxValue) else self.graph.constant(value, self.dtype)

    def cast(self, dtype: DType) -> OnnxValue:
        if dtype == self.dtype:
            return self
        return self.graph.node("Cast", self, dtype=dtype, to=element_type(dtype))

    def equals(self, other: Any) -> OnnxValue:
        return self.compare("Equal", other)

    def nans(self) -> OnnxValue:
        """NaN where the elements are NaN, and zero elsewhere."""
        return self.equals(self).select(0, self)

    def _logic(self, op: str, *others: OnnxValue) -> OnnxValue:
        return self.graph.node(op if self.dtype == BOOL else f"Bitwise{op}", self, *others)

    def __add__(self, other: Any) -> OnnxValue:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> OnnxValue:
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> OnnxValue:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> OnnxValue:
        """Division, which for integers truncates."""
        return self.apply("Div", other)

    def __neg__(self) -> OnnxValue:
        return self.like(0) - self if self.dtype.kind == "u" else self.apply("Neg")

    def __abs__(self) -> OnnxValue:
        return self.apply("Abs")

    def __lt__(self, other: Any) -> OnnxValue:
        return self.compare("Less", other)

    def __le__(self, other: Any) -> OnnxValue:
        return self.compare("LessOrEqual", other)

    def __ge__(self, other: Any) -> OnnxValue:
        return self.compare("GreaterOrEqual", other)

    def __and__(self, other: OnnxValue) -> OnnxValue:
        return self._logic("And", other)

    def __or__(self, other: OnnxValue) -> OnnxValue:
        return self._logic("Or", other)

    def __xor__(self, other: OnnxValue) -> OnnxValue:
        return self._logic("Xor", other)

    def __invert__(self) -> OnnxValue:
        """Avoids Not, which onnxruntime fuses into a Where by swapping the choices."""
        return self ^ self.like(True) if self.dtype == BOOL else self._logic("Not")


def compute_type(dtype: DType) -> DType:
    """The type to compute in. Runtimes have few kernels for small types, so those widen."""
    if is_half(dtype):
        return FLOAT32
    return INT32 if dtype.itemsize < 4 else INT64 if dtype == np.uint32 else dtype


def signed_type(dtype: DType) -> DType:
    """`compute_type` for Where, Add and Mul, whose result bits do not depend on signedness."""
    return INT64 if dtype == np.uint64 else compute_type(dtype)


def declared(x: OnnxValue, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
    """Declares `x` as an input or an output of a graph."""
    return helper.make_tensor_value_info(x.name, element_type(x.dtype), shape)


class ExportBuilder(OnnxBuilder):
    """Builds a graph with common-subexpression elimination, and with nested subgraphs."""

    opset, ir_version = 20, 9

    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__(reserved)
        self._outputs: ChainMap[Hashable, tuple[str, ...]] = ChainMap()
        self._constants: dict[Hashable, OnnxValue] = {}
        self._numbers = itertools.count()

    def fresh(self, stem: str, dtype: DType) -> OnnxValue:
        return OnnxValue(self, self.fresh_name(f"{stem}_{next(self._numbers)}"), dtype)

    def constant(self, data: Any, dtype: DType | None = None, name: str | None = None) -> OnnxValue:
        """Adds an initializer. `name`, if given, must be a reserved one."""
        array = np.asarray(data, dtype)
        contents = array.tobytes() if array.size <= _SMALL else id(array)
        key = name or (array.dtype, array.shape, contents)
        if key not in self._constants:
            name = name or self.fresh("constant", array.dtype).name
            self._constants[key], self.arrays[name] = OnnxValue(self, name, array.dtype), array
        return self._constants[key]

    def integers(self, numbers: Any) -> OnnxValue:
        """An int64 scalar or vector, as ONNX takes axes and bounds."""
        return self.constant(numbers, INT64)

    def node(
        self, op: str, *inputs: OnnxValue | None, dtype: DType | None = None, **named: Any
    ) -> OnnxValue:
        """Adds a node with one output, by default of its first input's type."""
        assert inputs[0] is not None
        return self.results(op, inputs, [inputs[0].dtype if dtype is None else dtype], **named)[0]

    def results(
        self,
        op: str,
        inputs: Sequence[OnnxValue | None],
        dtypes: Sequence[DType],
        label: str | None = None,
        **attributes: Any,
    ) -> list[OnnxValue]:
        """Adds a node, and returns its outputs. A runtime's error message quotes `label`."""
        names = ["" if value is None else value.name for value in inputs]
        while not names[-1]:
            names.pop()
        key = (op, *names, label, repr(attributes))
        if key not in self._outputs:
            outputs = self._outputs[key] = tuple(self.fresh(op, dtype).name for dtype in dtypes)
            title = f"{outputs[0]}: {label}" if label else outputs[0]
            self.nodes.append(helper.make_node(op, names, outputs, title, **attributes))
        return [OnnxValue(self, *pair) for pair in zip(self._outputs[key], dtypes, strict=True)]

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Within the block, nodes go to a subgraph, which `finish` returns."""
        outer = self.nodes, self._outputs
        self.nodes, self._outputs = [], self._outputs.new_child()
        try:
            yield
        finally:
            self.nodes, self._outputs = outer

    def finish(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        results: Sequence[OnnxValue],
    ) -> onnx.GraphProto:
        """Makes a graph of the nodes that `results` need, with those renamed to `outputs`."""
        pairs = zip(results, outputs, strict=True)
        copies = [helper.make_node("Identity", [value.name], [info.name]) for value, info in pairs]
        needed = needed_tensors(self.nodes + copies, (info.name for info in outputs))
        kept = [node for node in self.nodes + copies if not needed.isdisjoint(node.output)]
        return helper.make_graph(kept, self.fresh("graph", BOOL).name, inputs, outputs)
