"""An ONNX graph under construction, and the tensors that run between its nodes."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from jitnet.compiler.ir.dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Array,
    DType,
    is_half,
    sub_byte_format,
)
from jitnet.errors import UnsupportedError
from jitnet.graph.io.proto import nested_nodes

OPSET = 20
_SMALL = 64  # elements; equal constants up to this size are written once


class Inexpressible(Exception):
    """Something has no form in standard nodes. Whoever knows the op it came from reports it."""


@dataclass(frozen=True)
class Wire:
    """A tensor of the graph. Its operators add nodes, and take Python numbers too."""

    graph: Builder
    name: str
    dtype: DType

    def apply(self, op: str, *others: Any, **attributes: Any) -> Wire:
        """`op` of this and `others`, computed in a type that runtimes have the node for."""
        wide = carrier(self.dtype)
        operands = (self.like(x).cast(wide) for x in (self, *others))
        return self.graph.node(op, *operands, **attributes).cast(self.dtype)

    def compare(self, op: str, other: Any) -> Wire:
        """The condition `op` between this and `other`."""
        wide = carrier(self.dtype)
        return self.graph.node(op, self.cast(wide), self.like(other).cast(wide), dtype=BOOL)

    def select(self, chosen: Any, other: Any) -> Wire:
        """`chosen` where this condition holds, and `other` elsewhere."""
        model = chosen if isinstance(chosen, Wire) else other
        wide = signed_carrier(model.dtype)
        sides = (model.like(side).cast(wide) for side in (chosen, other))
        return self.graph.node("Where", self, *sides, dtype=wide).cast(model.dtype)

    def like(self, value: Any) -> Wire:
        """A number in this tensor's type. A tensor stays as it is."""
        return value if isinstance(value, Wire) else self.graph.constant(value, self.dtype)

    def cast(self, dtype: DType) -> Wire:
        """The elements converted to `dtype`."""
        if dtype == self.dtype:
            return self
        return self.graph.node("Cast", self, dtype=dtype, to=element_type(dtype))

    def equals(self, other: Any) -> Wire:
        """Where the elements equal `other`."""
        return self.compare("Equal", other)

    def nans(self) -> Wire:
        """NaN where the elements are NaN, and zero elsewhere."""
        return self.equals(self).select(0, self)

    def _logic(self, op: str, *others: Wire) -> Wire:
        return self.graph.node(op if self.dtype == BOOL else f"Bitwise{op}", self, *others)

    def __add__(self, other: Any) -> Wire:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Wire:
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> Wire:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Wire:
        """The quotient, which for integers is truncated."""
        return self.apply("Div", other)

    def __neg__(self) -> Wire:
        return self.like(0) - self if self.dtype.kind == "u" else self.apply("Neg")

    def __abs__(self) -> Wire:
        return self.apply("Abs")

    def __lt__(self, other: Any) -> Wire:
        return self.compare("Less", other)

    def __le__(self, other: Any) -> Wire:
        return self.compare("LessOrEqual", other)

    def __ge__(self, other: Any) -> Wire:
        return self.compare("GreaterOrEqual", other)

    def __and__(self, other: Wire) -> Wire:
        return self._logic("And", other)

    def __or__(self, other: Wire) -> Wire:
        return self._logic("Or", other)

    def __xor__(self, other: Wire) -> Wire:
        return self._logic("Xor", other)

    def __invert__(self) -> Wire:
        return self._logic("Not")


def element_type(dtype: DType) -> int:
    """ONNX's number for `dtype`."""
    if sub_byte_format(dtype):
        raise UnsupportedError(f"export does not write {dtype}; a loaded model has `save` for that")
    return helper.np_dtype_to_tensor_dtype(dtype)


def carrier(dtype: DType) -> DType:
    """The type to compute in. Runtimes have few nodes for narrow types, so those widen."""
    if is_half(dtype):
        return FLOAT32
    return INT32 if dtype.itemsize < 4 else INT64 if dtype == np.uint32 else dtype


def signed_carrier(dtype: DType) -> DType:
    """`carrier` for selections, sums and products, whose bits do not depend on a sign."""
    return INT64 if dtype == np.uint64 else carrier(dtype)


def declared(wire: Wire, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
    """`wire` as an input or an output of a graph."""
    return helper.make_tensor_value_info(wire.name, element_type(wire.dtype), shape)


class Builder:
    """Collects nodes and constants. Asked for the same node twice, it makes one."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.arrays: dict[str, Array] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._edge: ChainMap[Hashable, tuple[str, ...]] = ChainMap()
        self._constants: dict[Hashable, Wire] = {}
        self._reserved = frozenset(reserved)
        self._numbers = itertools.count()

    def fresh(self, stem: str, dtype: DType) -> Wire:
        """A tensor with a name that nothing else has."""
        names = (f"{stem}_{number}" for number in self._numbers)
        return Wire(self, next(name for name in names if name not in self._reserved), dtype)

    def constant(self, data: Any, dtype: DType | None = None, name: str | None = None) -> Wire:
        """An initializer. Only a reserved name may be asked for."""
        array = np.asarray(data, dtype)
        contents = array.tobytes() if array.size <= _SMALL else id(array)
        key = name or (array.dtype, array.shape, contents)
        if key not in self._constants:
            wire = Wire(self, name, array.dtype) if name else self.fresh("constant", array.dtype)
            self._constants[key], self.arrays[wire.name] = wire, array
        return self._constants[key]

    def integers(self, numbers: Any) -> Wire:
        """One int64 or a vector of them, as axes and bounds are given."""
        return self.constant(numbers, INT64)

    def node(self, op: str, *inputs: Wire | None, dtype: DType | None = None, **named: Any) -> Wire:
        """The one output of a node, by default of its first input's type."""
        assert inputs[0] is not None
        return self.results(op, inputs, [inputs[0].dtype if dtype is None else dtype], **named)[0]

    def results(
        self,
        op: str,
        inputs: Sequence[Wire | None],
        dtypes: Sequence[DType],
        label: str | None = None,
        **attributes: Any,
    ) -> list[Wire]:
        """The outputs of a node. A runtime quotes `label` if the node fails."""
        names = ["" if wire is None else wire.name for wire in inputs]
        while not names[-1]:
            names.pop()
        key = (op, *names, label, repr(attributes))
        if key not in self._edge:
            outputs = self._edge[key] = tuple(self.fresh(op, dtype).name for dtype in dtypes)
            title = f"{outputs[0]}: {label}" if label else outputs[0]
            self._nodes.append(helper.make_node(op, names, outputs, title, **attributes))
        return [Wire(self, *pair) for pair in zip(self._edge[key], dtypes, strict=True)]

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Within the block, nodes go to a subgraph, which `finish` returns."""
        outer = self._nodes, self._edge
        self._nodes, self._edge = [], self._edge.new_child()
        try:
            yield
        finally:
            self._nodes, self._edge = outer

    def finish(
        self,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
        results: Sequence[Wire],
    ) -> onnx.GraphProto:
        """The graph of the nodes that `results` need, with those under the names of `outputs`."""
        pairs = zip(results, outputs, strict=True)
        copies = [helper.make_node("Identity", [wire.name], [info.name]) for wire, info in pairs]
        needed, kept = {info.name for info in outputs}, []
        for node in reversed(self._nodes + copies):
            if not needed.isdisjoint(node.output):
                needed.update(names_read([node]))
                kept.append(node)
        return helper.make_graph(kept[::-1], self.fresh("graph", BOOL).name, inputs, outputs)


def names_read(nodes: Collection[onnx.NodeProto]) -> Iterator[str]:
    """The inputs of `nodes` and of the nodes in their subgraphs."""
    return (name for node in nested_nodes(nodes) for name in node.input)
